<!-- One of each thing that has a table of its own. version_1_more.npz was made from it, so it must not change. -->
<mujoco model="everything">
  <option viscosity="0.01" actuatorgroupdisable="3"/>
  <asset>
    <hfield name="spare" nrow="2" ncol="3" size="1 1 0.1 0.1"/>
    <hfield name="ground" nrow="3" ncol="2" size="2 2 0.02 0.1" elevation="0 1 0 1 1 0"/>
    <mesh name="badge" vertex="0 0 0  0.1 0 0  0 0.1 0  0 0 0.1"/>
    <mesh name="wedge" vertex="0 0 0  0.2 0 0  0.05 0.05 0.01  0 0.2 0  0 0 0.1"/>
    <mesh name="nut" vertex="0 0 0  0.1 0 0  0.13 0.07 0  0.05 0.12 0  -0.03 0.07 0
                             0 0 0.05  0.1 0 0.05  0.13 0.07 0.05  0.05 0.12 0.05  -0.03 0.07 0.05"/>
    <material name="glass" rgba="0 0 1 0"/>
    <material name="paint" rgba="1 0 0 1"/>
  </asset>
  <worldbody>
    <geom name="ground" type="hfield" hfield="ground"/>
    <geom name="post" type="cylinder" size="0.05 0.2" pos="1 1 0.3" material="glass" rgba="0 1 0 1"/>
    <site name="hook" pos="0.2 0 1"/>
    <body name="puppet" mocap="true" pos="-0.5 0 0.3"/>
    <body name="held" pos="-0.5 0 0.3"><freejoint/><geom name="held" type="mesh" mesh="nut"/></body>
    <body name="wedge" pos="0 0 0.012">
      <joint name="loose" type="free"/>
      <geom name="wedge" type="mesh" mesh="wedge" material="paint" condim="4" priority="1"/>
      <geom type="mesh" mesh="badge" contype="0" conaffinity="0" group="2"/>
    </body>
    <body name="arm" pos="0 0 0.6">
      <joint name="a" axis="0 1 0" range="-1 1" actuatorfrcrange="-2 2" actuatorgravcomp="true"/>
      <geom name="arm" type="capsule" size="0.02" fromto="0 0 0 0.3 0 0" contype="2"/>
      <site name="elbow" pos="0.3 0 0.05"/>
      <site name="eye" pos="0.05 0.05 -0.05" zaxis="0 0 -1"/>
      <camera name="camera"/>
      <body name="forearm" pos="0.3 0 0">
        <joint name="b" axis="0 1 0"/>
        <joint name="c" type="slide" axis="1 0 0" stiffness="50"/>
        <geom size="0.03" pos="0.1 0 0"/>
        <body name="hand" pos="0.2 0 0">
          <joint name="wrist" type="ball" range="0 1"/>
          <geom name="hand" type="mesh" mesh="nut"/>
          <site name="palm" pos="0.05 0 0"/>
          <body name="ring"><geom size="0.01" contype="0" conaffinity="0"/></body>
        </body>
      </body>
    </body>
  </worldbody>
  <contact>
    <pair geom1="post" geom2="ground"/>
    <pair geom1="hand" geom2="arm" condim="1"/>
    <exclude body1="held" body2="wedge"/>
  </contact>
  <tendon>
    <spatial name="cord" stiffness="5" range="0 0.9" actuatorfrcrange="-1 1">
      <site site="hook"/><site site="elbow"/><site site="eye"/>
      <pulley divisor="2"/>
      <site site="hook"/><site site="palm"/>
    </spatial>
    <fixed name="belt" frictionloss="0.01"><joint joint="b" coef="1"/><joint joint="c" coef="-2"/></fixed>
  </tendon>
  <equality>
    <weld body1="puppet" body2="held"/>
    <connect site1="hook" site2="palm" active="false"/>
    <joint joint1="a" joint2="b"/>
    <joint joint1="c" active="false"/>
    <tendon tendon1="belt" tendon2="cord" active="false"/>
  </equality>
  <actuator>
    <motor name="shoulder" joint="a" ctrlrange="-1 1" damping="0.01"/>
    <general name="winch" tendon="cord" dyntype="filter" dynprm="0.1" actearly="true" forcerange="-1 1"/>
    <position joint="wrist" gear="0 1 0" kp="0.1"/>
    <motor jointinparent="loose" gear="0 0 1 0 0 0" group="3"/>
    <position site="palm" refsite="hook" gear="0 0 0 0 1 0" kp="0.1"/>
    <intvelocity site="eye" gear="1 0 0 0 0 0" actrange="-1 1"/>
  </actuator>
  <sensor>
    <rangefinder site="eye" cutoff="5"/>
    <jointpos joint="b" cutoff="1"/>
    <ballquat joint="wrist"/>
    <ballangvel joint="wrist"/>
    <jointactuatorfrc joint="a"/>
    <jointlimitvel joint="a"/>
    <jointlimitfrc joint="wrist"/>
    <tendonlimitfrc tendon="cord"/>
    <tendonvel tendon="belt"/>
    <actuatorfrc actuator="winch"/>
    <subtreecom body="forearm"/>
    <clock/>
    <gyro site="palm"/>
    <framepos objtype="geom" objname="hand" reftype="camera" refname="camera"/>
    <frameyaxis objtype="xbody" objname="hand"/>
    <framelinvel objtype="body" objname="hand" reftype="site" refname="eye"/>
    <user dim="2"/>
  </sensor>
  <keyframe><key name="start" time="1"/></keyframe>
</mujoco>
