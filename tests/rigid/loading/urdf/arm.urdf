<?xml version="1.0" encoding="UTF-8"?>
<!-- A two-link arm with a gripper. -->
<robot name="arm">
  <material name="steel"><color rgba="0.2 0.4 0.6 1"/></material>
  <link name="base">
    <inertial><mass value="3"/><inertia ixx="0.02" iyy="0.02" izz="0.03" ixy="0" ixz="0" iyz="0"/></inertial>
    <collision><geometry><cylinder radius="0.15" length="0.1"/></geometry></collision>
  </link>
  <joint name="shoulder" type="continuous">
    <parent link="base"/><child link="upper"/>
    <origin xyz="0 0 0.3" rpy="1.5707963267948966 0 0.5"/>
    <axis xyz="0 0 2"/>
    <limit effort="40" velocity="2"/>
    <dynamics damping="0.1" friction="0.05"/>
  </joint>
  <link name="upper">
    <inertial>
      <origin xyz="0.2 0 0" rpy="0 1.5707963267948966 0"/>
      <mass value="2"/><inertia ixx="0.03" iyy="0.025" izz="0.01" ixy="0" ixz="0" iyz="0"/>
    </inertial>
    <visual><geometry><box size="0.4 0.06 0.06"/></geometry><material name="steel"/></visual>
    <collision><origin xyz="0.2 0 0"/><geometry><box size="0.4 0.06 0.06"/></geometry></collision>
  </link>
  <joint name="elbow" type="revolute">
    <parent link="upper"/><child link="fore"/>
    <origin xyz="0.4 0 0"/>
    <axis xyz="0 0 1"/>
    <limit lower="0.5" upper="2.5" effort="20" velocity="2"/>
  </joint>
  <link name="fore">
    <inertial>
      <origin xyz="0.15 0 0"/>
      <mass value="1"/><inertia ixx="0.002" iyy="0.008" izz="0.009" ixy="0.0005" ixz="0" iyz="0"/>
    </inertial>
    <collision><origin xyz="0.15 0 0"/><geometry><sphere radius="0.05"/></geometry></collision>
  </link>
  <joint name="wrist" type="fixed"><parent link="fore"/><child link="hand"/><origin xyz="0.3 0 0"/></joint>
  <link name="hand"/>
  <joint name="left" type="prismatic">
    <parent link="hand"/><child link="left_finger"/>
    <axis xyz="0 0 1"/>
    <limit lower="0" upper="0.04" effort="30" velocity="0.2"/>
  </joint>
  <link name="left_finger">
    <inertial><mass value="0.02"/><inertia ixx="1e-6" iyy="1e-6" izz="1e-6" ixy="0" ixz="0" iyz="0"/></inertial>
  </link>
  <joint name="right" type="prismatic">
    <parent link="hand"/><child link="right_finger"/>
    <axis xyz="0 0 1"/>
    <limit lower="-0.1" upper="0" effort="30" velocity="0.2"/>
    <mimic joint="left" multiplier="-2" offset="-0.01"/>
  </joint>
  <link name="right_finger">
    <inertial><mass value="0.02"/><inertia ixx="1e-6" iyy="1e-6" izz="1e-6" ixy="0" ixz="0" iyz="0"/></inertial>
  </link>
</robot>
