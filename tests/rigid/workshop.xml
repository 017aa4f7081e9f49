<!-- One of everything beyond joints and plain contacts, for comparison with MuJoCo. -->
<mujoco>
  <option timestep="0.003" density="30" viscosity="0.2" wind="0.5 -0.3 0.1" impratio="3" magnetic="0.1 -0.4 0.2"/>
  <default>
    <geom size="0.05" friction="0.7 0.03 0.02"/>
    <joint armature="0.005" damping="0.02"/>
  </default>
  <worldbody>
    <geom name="floor" type="plane" size="3 3 1" euler="3 -2 0"/>
    <site name="hook" pos="0.3 0.1 0.7" euler="10 20 30"/>
    <body name="puppet" mocap="true" pos="-0.4 0 0.3" euler="5 0 20">
      <geom name="paddle" pos="0 0.6 -0.22"/>
      <site name="grip" pos="0.02 0 -0.05"/>
    </body>
    <body name="arm" pos="0 0 0.25">
      <joint name="shoulder" axis="0 1 0" range="-3 4" margin="0.01" ref="3"/>
      <geom type="capsule" size="0.03" fromto="0 0 0 0.2 0 0"/>
      <site name="upper" pos="0.1 0.02 0.04" euler="20 0 -30"/>
      <body name="forearm" pos="0.2 0 0">
        <joint name="elbow" axis="0.1 1 0.3" frictionloss="0.05" actuatorfrcrange="-1 1"/>
        <joint name="reach" type="slide" axis="1 0 0" range="-0.02 0.02"/>
        <geom type="capsule" size="0.025" fromto="0 0 0 0.15 0 -0.05"/>
        <site name="lower" pos="0.08 -0.02 0.03" euler="0 40 10"/>
        <camera name="eye" pos="0.1 0 0.1" euler="0 30 10"/>
        <body name="hand" pos="0.17 0 -0.08" euler="10 0 20">
          <joint name="wrist" type="ball" range="0 3"/>
          <geom name="palm" pos="0.02 0 -0.07" condim="4"/>
          <site name="tip" pos="0.02 0 -0.08" size="0.07" euler="170 10 0"/>
        </body>
      </body>
    </body>
    <body name="ball" pos="0.3 0.3 0.06">
      <freejoint name="ball"/>
      <geom name="ball" condim="6"/>
      <site name="skin" type="box" size="0.06 0.06 0.06" euler="0 70 0"/>
    </body>
    <body name="pebble" pos="-0.37 0.68 0.04">
      <freejoint/>
      <geom name="pebble" condim="1" priority="1"/>
      <geom size="0.03" pos="0.06 0 -0.02"/>
      <geom size="0.03" pos="-0.06 0 -0.02" condim="4"/>
      <site name="heel" type="ellipsoid" size="0.05 0.04 0.06" pos="-0.06 0 -0.02"/>
      <site name="pebble" type="capsule" size="0.06 0.02"/>
    </body>
    <body name="load" pos="-0.38 0 0.2">
      <freejoint/>
      <geom pos="0.01 0.02 0"/>
      <site name="lug" pos="0 0 0.05" euler="0 0 10"/>
      <body name="flap" pos="0.1 0 -0.1">
        <joint name="flap" axis="1 0 0.2"/>
        <geom name="flap" pos="0 0.03 -0.05"/>
        <site name="edge" type="cylinder" size="0.1 0.11"/>
      </body>
    </body>
    <body name="bob" pos="-0.2 -0.3 0.3">
      <freejoint/>
      <geom type="capsule" size="0.03 0.05" contype="0" conaffinity="0"/>
      <site name="bob" pos="0.02 0 0.1"/>
    </body>
  </worldbody>
  <contact>
    <pair geom1="flap" geom2="floor" condim="6" friction="0.8 0.4 0.02 0.01 0.03" solreffriction="0.05 1"
          margin="0.01"/>
  </contact>
  <tendon>
    <fixed name="belt" range="-0.05 0.04" margin="0.01" stiffness="2 0.5 0.5" springlength="-0.02 0.03"
           damping="0.05 0.01 0.01" frictionloss="0.05" actuatorfrcrange="-0.4 0.5">
      <joint joint="shoulder" coef="0.6"/>
      <joint joint="elbow" coef="-0.4"/>
    </fixed>
    <spatial name="cord" range="0 0.72" stiffness="20" damping="0.5">
      <site site="hook"/><site site="upper"/><site site="lower"/>
      <pulley divisor="4"/>
      <site site="lower"/><site site="skin"/>
    </spatial>
    <spatial name="string" range="0.1 0.36" solreflimit="0.03 0.8"><site site="grip"/><site site="bob"/></spatial>
    <fixed name="lever"><joint joint="flap" coef="0.2"/><joint joint="reach" coef="1"/></fixed>
  </tendon>
  <equality>
    <weld name="carry" body1="puppet" body2="load" anchor="0.01 0.02 0.03" torquescale="0.3" solref="0.03 1"/>
    <weld site1="lug" site2="grip" solref="0.1 1" solimp="0.5 0.7 0.05"/>
    <weld body1="bob" body2="flap" relpose="0.1 0.3 -0.1 1 0.1 0 0.1" solref="0.3 1" solimp="0.1 0.2 0.5"/>
    <connect body1="hand" body2="ball" anchor="0.1 0.1 0" solref="0.1 1" solimp="0.1 0.3 0.1"/>
    <connect site1="bob" site2="hook" solref="0.5 1" solimp="0.05 0.1 1" active="false"/>
    <joint joint1="flap" joint2="shoulder" polycoef="0.02 0.5 0.3 -0.2 0.1" solimp="0.3 0.5 0.1"/>
    <joint joint1="elbow" polycoef="0.3 0 0 0 0" solref="0.2 1" solimp="0.1 0.2 0.3"/>
    <tendon tendon1="lever" tendon2="cord" polycoef="0 0.3 0.1 0 0" solref="0.1 1" solimp="0.2 0.4 0.1"/>
  </equality>
  <actuator>
    <motor name="winch" tendon="cord" gear="2" damping="0.05"/>
    <position name="tension" tendon="belt" kp="1" kv="0.1" timeconst="0.02"/>
    <motor tendon="belt" gear="0.5" forcerange="-0.3 0.3"/>
    <motor name="jet" site="tip" gear="0.5 0 1 0 0.1 0.05"/>
    <position site="tip" refsite="upper" gear="1 0.5 0 0 0 0" kp="2" kv="0.3"/>
    <position site="edge" refsite="hook" gear="0 0 0 0.3 0 1" kp="0.3" kv="0.02"/>
    <intvelocity name="crank" joint="elbow" kp="3" actrange="-0.02 0.03"/>
    <general name="lag" joint="shoulder" dyntype="filter" dynprm="0.03" actearly="true" gaintype="affine"
             gainprm="1 0.2 -0.1"/>
    <position joint="wrist" gear="0.5 1 0" kp="1" timeconst="0.05"/>
  </actuator>
  <sensor>
    <jointpos name="angle" joint="elbow"/><jointvel joint="reach"/><jointactuatorfrc joint="elbow"/>
    <ballquat joint="wrist"/><ballangvel joint="wrist" cutoff="1"/>
    <jointlimitpos joint="shoulder"/><jointlimitvel joint="shoulder"/><jointlimitfrc joint="shoulder"/>
    <jointlimitpos joint="wrist"/><jointlimitvel joint="wrist"/><jointlimitfrc joint="wrist"/>
    <tendonpos tendon="cord"/><tendonvel tendon="belt"/><tendonactuatorfrc tendon="belt"/>
    <tendonlimitpos tendon="belt"/><tendonlimitvel tendon="belt"/><tendonlimitfrc tendon="string"/>
    <actuatorpos actuator="winch"/><actuatorvel actuator="jet"/><actuatorfrc actuator="lag"/>
    <framepos objtype="site" objname="tip"/>
    <framepos objtype="body" objname="hand" reftype="geom" refname="ball"/>
    <framequat objtype="xbody" objname="hand" reftype="body" refname="flap"/>
    <framexaxis objtype="camera" objname="eye"/>
    <frameyaxis objtype="geom" objname="palm" reftype="site" refname="lug"/>
    <framezaxis objtype="site" objname="grip"/>
    <framelinvel objtype="site" objname="tip" reftype="site" refname="edge"/>
    <framelinvel objtype="body" objname="hand"/>
    <frameangvel objtype="xbody" objname="ball" reftype="camera" refname="eye"/>
    <framelinacc objtype="site" objname="tip"/><framelinacc objtype="site" objname="hook"/>
    <frameangacc objtype="geom" objname="flap"/>
    <gyro name="gyro" site="tip"/><velocimeter site="lower"/><magnetometer site="tip"/>
    <accelerometer site="tip"/><accelerometer site="skin"/><accelerometer site="grip"/>
    <force site="upper"/><torque site="upper"/><force site="tip"/><torque site="tip"/>
    <force site="edge"/><torque site="edge"/><force site="grip"/><torque site="skin"/>
    <touch site="heel"/><touch site="skin"/><touch site="pebble" cutoff="6"/><touch site="edge"/>
    <subtreecom body="arm"/><subtreelinvel body="forearm"/><subtreeangmom body="arm"/>
    <subtreecom body="world"/><subtreeangmom body="world"/>
    <rangefinder site="tip"/><rangefinder site="skin"/><rangefinder site="hook"/>
    <clock/><e_kinetic/>
  </sensor>
</mujoco>
