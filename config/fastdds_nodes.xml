<?xml version="1.0" encoding="UTF-8"?>
<!-- The nodes load this themselves. They receive through a UDP socket, also from the same machine, because
     in a publisher's shared memory one image overwrites the preceding messages. -->
<profiles xmlns="http://www.eprosima.com">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>large_buffer</transport_id>
      <type>UDPv4</type>
      <receiveBufferSize>16777216</receiveBufferSize>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="receiver" is_default_profile="true">
    <rtps>
      <userTransports>
        <transport_id>large_buffer</transport_id>
      </userTransports>
      <useBuiltinTransports>false</useBuiltinTransports>
      <!-- ROS_AUTOMATIC_DISCOVERY_RANGE=LOCALHOST adds shared memory again; this keeps publishers from choosing it. -->
      <defaultUnicastLocatorList>
        <locator>
          <udpv4/>
        </locator>
      </defaultUnicastLocatorList>
    </rtps>
  </participant>
</profiles>
