<!-- A 9 kg four-legged robot with twelve position servos. -->
<mujoco model="quadruped">
  <compiler angle="radian"/>
  <option timestep="0.004" integrator="implicitfast"/>
  <default>
    <joint armature="0.01" damping="0.1"/>
    <geom type="capsule" friction="0.8" rgba="0.25 0.27 0.3 1"/>
    <position kp="40" kv="1" forcerange="-20 20" inheritrange="1"/>
    <default class="roll">
      <joint axis="1 0 0" range="-0.6 0.6"/>
    </default>
    <default class="hip">
      <joint axis="0 1 0" range="-0.6 2"/>
    </default>
    <default class="knee">
      <joint axis="0 1 0" range="-2.5 -0.3"/>
    </default>
    <default class="thigh">
      <geom fromto="0 0 0 0 0 -0.18" size="0.025" mass="0.7"/>
    </default>
    <default class="shin">
      <geom fromto="0 0 0 0 0 -0.16" size="0.014" mass="0.2"/>
    </default>
    <default class="foot">
      <geom type="sphere" pos="0 0 -0.18" size="0.024" mass="0.05"/>
    </default>
  </default>
  <worldbody>
    <geom name="floor" type="plane" size="0 0 0.05" rgba="0.8 0.8 0.8 1"/>
    <body name="trunk" pos="0 0 0.4">
      <freejoint name="root"/>
      <geom name="trunk" size="0.075" fromto="-0.18 0 0 0.18 0 0" mass="5.2" rgba="0.9 0.6 0.2 1"/>
      <body name="front_left_thigh" pos="0.2 0.11 0">
        <joint name="front_left_roll" class="roll"/>
        <joint name="front_left_hip" class="hip"/>
        <geom name="front_left_thigh" class="thigh"/>
        <body name="front_left_shin" pos="0 0 -0.18">
          <joint name="front_left_knee" class="knee"/>
          <geom name="front_left_shin" class="shin"/>
          <geom name="front_left_foot" class="foot"/>
        </body>
      </body>
      <body name="front_right_thigh" pos="0.2 -0.11 0">
        <joint name="front_right_roll" class="roll"/>
        <joint name="front_right_hip" class="hip"/>
        <geom name="front_right_thigh" class="thigh"/>
        <body name="front_right_shin" pos="0 0 -0.18">
          <joint name="front_right_knee" class="knee"/>
          <geom name="front_right_shin" class="shin"/>
          <geom name="front_right_foot" class="foot"/>
        </body>
      </body>
      <body name="rear_left_thigh" pos="-0.2 0.11 0">
        <joint name="rear_left_roll" class="roll"/>
        <joint name="rear_left_hip" class="hip"/>
        <geom name="rear_left_thigh" class="thigh"/>
        <body name="rear_left_shin" pos="0 0 -0.18">
          <joint name="rear_left_knee" class="knee"/>
          <geom name="rear_left_shin" class="shin"/>
          <geom name="rear_left_foot" class="foot"/>
        </body>
      </body>
      <body name="rear_right_thigh" pos="-0.2 -0.11 0">
        <joint name="rear_right_roll" class="roll"/>
        <joint name="rear_right_hip" class="hip"/>
        <geom name="rear_right_thigh" class="thigh"/>
        <body name="rear_right_shin" pos="0 0 -0.18">
          <joint name="rear_right_knee" class="knee"/>
          <geom name="rear_right_shin" class="shin"/>
          <geom name="rear_right_foot" class="foot"/>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <position name="front_left_roll" joint="front_left_roll"/>
    <position name="front_left_hip" joint="front_left_hip"/>
    <position name="front_left_knee" joint="front_left_knee"/>
    <position name="front_right_roll" joint="front_right_roll"/>
    <position name="front_right_hip" joint="front_right_hip"/>
    <position name="front_right_knee" joint="front_right_knee"/>
    <position name="rear_left_roll" joint="rear_left_roll"/>
    <position name="rear_left_hip" joint="rear_left_hip"/>
    <position name="rear_left_knee" joint="rear_left_knee"/>
    <position name="rear_right_roll" joint="rear_right_roll"/>
    <position name="rear_right_hip" joint="rear_right_hip"/>
    <position name="rear_right_knee" joint="rear_right_knee"/>
  </actuator>
  <keyframe>
    <key name="home" qpos="0 0 0.3  1 0 0 0  0 0.7 -1.4  0 0.7 -1.4  0 0.7 -1.4  0 0.7 -1.4"
         ctrl="0 0.7 -1.4  0 0.7 -1.4  0 0.7 -1.4  0 0.7 -1.4"/>
  </keyframe>
</mujoco>
