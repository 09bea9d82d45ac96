<?xml version="1.0" encoding="UTF-8"?>
<!-- For a process that publishes large images. Set FASTRTPS_DEFAULT_PROFILES_FILE (Jazzy) or
     FASTDDS_DEFAULT_PROFILES_FILE (Kilted and later) to this file.
     Fast DDS gives a publisher 512 kB of shared memory, where one image overwrites the preceding messages. -->
<profiles xmlns="http://www.eprosima.com">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>large_segment</transport_id>
      <type>SHM</type>
      <segment_size>16777216</segment_size>
    </transport_descriptor>
    <transport_descriptor>
      <transport_id>network</transport_id>
      <type>UDPv4</type>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="image_publisher" is_default_profile="true">
    <rtps>
      <userTransports>
        <transport_id>large_segment</transport_id>
        <transport_id>network</transport_id>
      </userTransports>
      <useBuiltinTransports>false</useBuiltinTransports>
    </rtps>
  </participant>
</profiles>
