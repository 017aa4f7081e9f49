<!-- A pole hanging from a cart on a rail. The hinge reads 0 with the pole upright. -->
<mujoco model="cartpole">
  <option timestep="0.01"/>
  <default>
    <geom contype="0" conaffinity="0"/>
  </default>
  <worldbody>
    <geom name="rail" type="capsule" fromto="-2.2 0 1 2.2 0 1" size="0.015" rgba="0.5 0.5 0.5 1"/>
    <body name="cart" pos="0 0 1">
      <joint name="slider" type="slide" axis="1 0 0" range="-2 2" damping="0.05"/>
      <geom name="cart" type="box" size="0.15 0.08 0.06" mass="1" rgba="0.2 0.4 0.8 1"/>
      <body name="pole">
        <joint name="hinge" axis="0 1 0" damping="0.002"/>
        <geom name="pole" type="capsule" fromto="0 0 0 0 0 0.8" size="0.025" mass="0.15" rgba="0.9 0.6 0.2 1"/>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor name="push" joint="slider" gear="12" ctrlrange="-1 1"/>
  </actuator>
  <keyframe>
    <key name="hanging" qpos="0 3.14159265"/>
  </keyframe>
</mujoco>
