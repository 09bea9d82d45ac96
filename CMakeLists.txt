cmake_minimum_required(VERSION 3.20)
project(cunls_ros)

find_package(ament_cmake REQUIRED)
find_package(rosidl_default_generators REQUIRED)
find_package(geometry_msgs REQUIRED)
find_package(std_msgs REQUIRED)

rosidl_generate_interfaces(${PROJECT_NAME}
  msg/FeatureMatches.msg msg/InlierMask.msg msg/OdometryStatus.msg srv/SetPose.srv
  DEPENDENCIES geometry_msgs std_msgs)
# The ROS wheels export NumPy's include folder, which CMake forbids when it lies in the source tree's .venv.
set_property(TARGET ${PROJECT_NAME}__rosidl_generator_py PROPERTY INTERFACE_INCLUDE_DIRECTORIES "")

# rosidl has already claimed the Python package, so ament_python_install_package cannot: add the sources to it.
set(package_dir ${PYTHON_INSTALL_DIR}/${PROJECT_NAME})
install(DIRECTORY ${PROJECT_NAME}/ DESTINATION ${package_dir} PATTERN __pycache__ EXCLUDE)
install(DIRECTORY kernels DESTINATION ${package_dir})
install(DIRECTORY config DESTINATION ${package_dir} FILES_MATCHING PATTERN "*.yaml")
install(DIRECTORY config launch DESTINATION share/${PROJECT_NAME} PATTERN __pycache__ EXCLUDE)

foreach(node bag_player odometry_node pose_node tracker_node)
  configure_file(scripts/executable.in ${node} @ONLY)
  install(PROGRAMS ${PROJECT_BINARY_DIR}/${node} DESTINATION lib/${PROJECT_NAME})
endforeach()
install(PROGRAMS scripts/cunls-ros DESTINATION bin)

ament_export_dependencies(rosidl_default_runtime)
ament_package()
