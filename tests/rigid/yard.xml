<!-- The odd corners of the features in workshop.xml, in a scene large enough to be solved by islands. -->
<mujoco>
  <option timestep="0.004" integrator="implicitfast" cone="elliptic" viscosity="0.1" actuatorgroupdisable="3"/>
  <default><geom size="0.05"/></default>
  <worldbody>
    <geom name="floor" type="plane" size="3 3 1"/>
    <site name="post" pos="0 0 1"/><site name="peg" pos="0.3 0 1"/>
    <body name="shelf" pos="2 0 0.1"><geom name="shelf" size="0.1"/><site name="shelf" size="0.2"/></body>
    <body name="puppet" mocap="true" pos="1 1 0.5">
      <site name="puppet"/>
      <body name="crane" pos="0 0 -0.1" gravcomp="0.7">
        <joint name="swing" axis="1 0 0" pos="0 0 0.1" actuatorgravcomp="true" actuatorfrcrange="-0.3 0.2"/>
        <joint name="hoist" type="slide" range="-0.01 0.01" margin="0.02" springref="0.05" stiffness="30"/>
        <geom pos="0.02 0.1 0"/><site name="crane" pos="0 0.1 0"/>
        <body name="marker" pos="0.1 0 0"><site name="marker" euler="10 50 0"/></body>
      </body>
    </body>
    <body name="slider" pos="-1 0 0.045">
      <joint name="x" type="slide" axis="1 0 0" frictionloss="0.2"/><joint name="z" type="slide" armature="0.3"/>
      <geom condim="4"/><site name="slider"/>
    </body>
    <body name="top" pos="-1 1 0.3"><joint name="top" type="ball" range="0 2" stiffness="0.01"/><geom/></body>
    <body name="a" pos="2.02 0 0.24"><freejoint name="a"/><geom/><site name="a" pos="0 0.02 0"/></body>
    <body name="b" pos="0 0.2 0.048">
      <joint name="b" type="free" damping="0.01" frictionloss="0.002" armature="0.001" stiffness="0.2"/>
      <geom type="capsule" size="0.05 0.1" euler="0 90 0" margin="0.02" gap="0.01"/><site name="b" size="0.3"/>
    </body>
    <body name="c" pos="0.03 0.21 0.14" gravcomp="0.2">
      <freejoint/><geom solref="-3000 -50" condim="6"/><site name="c" pos="0.01 0 0"/>
      <body name="rider" pos="0 0.1 0"><geom name="rider" size="0.02"/><site name="rider"/></body>
    </body>
    <body name="d" pos="0.5 -0.5 0.06">
      <freejoint/><geom name="d"/><site name="d" pos="0 0 0.04"/>
      <body name="left" pos="0.1 0 0">
        <joint name="left" axis="0 1 0" armature="0.002"/><joint name="twist" type="ball" pos="0 0.01 0"/>
        <geom pos="0.05 0 0"/><site name="left" pos="0.05 0 0.05"/>
      </body>
      <body name="right" pos="-0.1 0 0">
        <joint name="right" axis="0 1 0" ref="20"/>
        <geom pos="-0.05 0 0"/><site name="right" pos="-0.05 0 0.05"/>
      </body>
    </body>
  </worldbody>
  <contact><pair geom1="rider" geom2="floor" condim="1" margin="0.2" solref="0.2 1"/></contact>
  <tendon>
    <spatial name="still" range="0 0.1" frictionloss="1"><site site="post"/><site site="peg"/></spatial>
    <spatial name="across" stiffness="5" damping="0.3" frictionloss="0.1">
      <site site="left"/><site site="d"/><site site="right"/>
    </spatial>
    <spatial name="leash" range="0 1.01" damping="0.2"><site site="slider"/><site site="b"/></spatial>
    <fixed name="far" damping="0.01" range="-0.01 0.01"><joint joint="swing" coef="0.1"/><joint joint="x" coef="1"/></fixed>
    <fixed name="near" damping="0.1"><joint joint="hoist" coef="2"/><joint joint="swing" coef="-0.3"/></fixed>
  </tendon>
  <equality>
    <weld body1="marker" solref="0.3 1" solimp="0.1 0.2 0.5"/>
    <weld body1="shelf" body2="puppet"/>
    <connect body1="left" body2="right" anchor="-0.1 0 0.1" solref="-200 -10"/>
    <weld body1="a" body2="top" torquescale="0" solref="0.5 1" solimp="0.05 0.1 1"/>
    <joint joint1="right" joint2="z" polycoef="0 2 0 0 0" solref="0.1 1"/>
    <tendon tendon1="across" solref="0.1 1"/>
  </equality>
  <actuator>
    <position joint="swing" kp="2" dampratio="1" damping="0.02 0.01 0.01" armature="0.01" gear="2"/>
    <damper joint="swing" kv="0.3" ctrlrange="0 1" armature="0.002"/>
    <cylinder joint="hoist" timeconst="0.05" area="0.5" bias="0.1 -2 -0.3"/>
    <intvelocity jointinparent="top" gear="0 0.3 1" kp="0.01" kv="0.001" actrange="-9 9"/>
    <general joint="top" gear="0.1 0 0" input="vel" gainprm="0.1" biastype="affine" biasprm="0 -0.1 0"/>
    <general joint="twist" gear="0 0.1 0" input="pos" gainprm="0.1" biastype="affine" biasprm="0 -0.1 0"/>
    <velocity jointinparent="a" gear="0.2 0 0 0.01 0.02 0" kv="1"/>
    <general joint="x" group="3" dyntype="filterexact" dynprm="0.1" forcerange="0.1 1"/>
    <general tendon="near" dyntype="integrator" actearly="true" gaintype="affine" gainprm="1 1 -2"/>
    <position site="c" refsite="a" gear="0.3 0.1 0 0 0.01 0" kp="0.5" kv="0.2"/>
    <velocity site="rider" gear="0 0 1 0 0 0" kv="0.4"/>
    <position site="left" refsite="right" gear="1 0 1 0 0 0" kp="1" kv="0.3"/>
    <motor site="post" gear="1 0 0 0 0 0"/>
  </actuator>
  <sensor>
    <force site="rider"/><torque site="rider"/><force site="marker"/><torque site="crane"/>
    <force site="shelf"/><torque site="puppet"/><force site="left"/><torque site="right"/><force site="post"/>
    <touch site="shelf"/><touch site="b"/><accelerometer site="marker"/><accelerometer site="shelf"/>
    <jointlimitpos joint="hoist"/><jointlimitvel joint="hoist"/><jointlimitfrc joint="hoist"/>
    <jointactuatorfrc joint="swing"/>
    <tendonlimitfrc tendon="far"/>
    <subtreecom body="marker"/><subtreelinvel body="marker"/><subtreeangmom body="puppet"/>
    <framelinvel objtype="site" objname="post" reftype="xbody" refname="left"/>
    <framepos objtype="body" objname="marker" reftype="body" refname="world"/>
  </sensor>
</mujoco>
