<mujoco model="anatomy">
  <!-- Muscles on tendons that wrap, a slider-crank, tendon armature, wings in a fluid, adhesion and a moving floor. -->
  <option timestep="0.002" density="40" viscosity="0.05" wind="0.5 -0.3 0.1"/>
  <default>
    <geom contype="0" conaffinity="0"/>
    <joint damping="0.02" armature="0.002"/>
    <default class="solid"><geom contype="1" conaffinity="0" margin="0.002" gap="0.02"/></default>
  </default>
  <worldbody>
    <geom name="floor" type="plane" size="0 0 1" conaffinity="1" euler="3 -2 0" surfacevel="0.1 0 0.3 0 0 0.05"/>
    <site name="shoulder" pos="-0.1 0.01 1.05"/>
    <site name="back" pos="-0.12 -0.02 0.97"/>
    <site name="above" pos="0.01 0 1.1"/>
    <site name="cylinder" pos="0.5 0.05 0.9" zaxis="-1 0.1 0.2"/>
    <geom name="head" size="0.05" pos="0 0 1"/>
    <body name="upper" pos="0 0 1">
      <joint name="socket" type="ball" stiffness="2"/>
      <geom type="capsule" size="0.02" fromto="0 0 0 0.3 0 0"/>
      <site name="deltoid" pos="0.12 0.01 0.03"/>
      <site name="pit" pos="0.13 -0.01 -0.03"/>
      <site name="biceps" pos="0.15 0.02 0.03"/>
      <site name="over" pos="0.31 0 0.08"/>
      <geom name="elbow" type="cylinder" size="0.04 0.03" pos="0.3 0 0" zaxis="0.1 1 0"/>
      <geom name="ring" type="cylinder" size="0.015 0.01" pos="0.28 0 -0.06" zaxis="0 1 0.2"/>
      <site name="eye" pos="0.28 0 -0.06"/>
      <body name="lower" pos="0.3 0 0">
        <joint name="elbow" axis="0 1 0" stiffness="0.5"/>
        <joint name="reach" type="slide" axis="1 0 0" stiffness="200"/>
        <geom type="capsule" size="0.02" fromto="0 0 0 0.25 0 0"/>
        <geom type="box" size="0.08 0.05 0.004" pos="0.2 0.03 0" euler="20 10 0" fluidshape="ellipsoid"/>
        <site name="radius" pos="0.1 -0.03 0.02"/>
        <site name="ulna" pos="0.12 0.02 -0.02"/>
        <site name="wrist" pos="0.25 0 0"/>
        <geom name="bead" size="0.02" pos="0.18 0 0.04"/>
        <site name="core" pos="0.18 0 0.045"/>
      </body>
      <body name="fin" pos="0.1 0 0">
        <joint name="fin" axis="1 0.2 0" stiffness="0.3"/>
        <geom type="capsule" size="0.015" fromto="0 0 0 0 0.15 0" fluidshape="ellipsoid" fluidcoef="0.6 0.2 1 2 0.5"/>
        <site name="tip" pos="0 0.15 0"/>
      </body>
    </body>
    <body name="leaf" pos="1 0 1" euler="20 30 0">
      <freejoint/>
      <geom type="ellipsoid" size="0.1 0.06 0.01" fluidshape="ellipsoid"/>
      <geom type="cylinder" size="0.01 0.04" pos="0.05 0 0.02" fluidshape="ellipsoid"/>
    </body>
    <body name="card" pos="1.5 0 1">
      <joint type="slide" axis="1 0 0"/>
      <joint type="slide" axis="0 0 1"/>
      <joint axis="0 1 0"/>
      <inertial pos="0 0 0" mass="0.05" diaginertia="2e-4 2e-4 3e-4"/>
      <geom type="box" size="0.08 0.05 0.002" euler="0 25 0" fluidshape="ellipsoid"/>
    </body>
    <body name="gecko" pos="0 1 0.085">
      <freejoint/>
      <geom name="pad" class="solid" type="capsule" size="0.04 0.06" zaxis="1 0 0.1"/>
      <body name="toe" pos="0.15 0 0">
        <joint name="toe" axis="0 1 0"/>
        <site name="toe"/>
        <geom name="toe" class="solid" size="0.04" adhesion="3" condim="4" surfacevel="0 0 0 1 2 3"/>
      </body>
    </body>
    <body name="magnet" pos="0 -1 -0.005">
      <joint type="slide" axis="0 0 1" stiffness="150" springref="0.05"/>
      <joint type="slide" axis="1 0 0"/>
      <geom name="magnet" size="0.04"/>
    </body>
  </worldbody>
  <contact><pair geom1="floor" geom2="magnet" gap="0.03" adhesion="3"/></contact>
  <tendon>
    <spatial name="deltoid" damping="0.5">
      <site site="shoulder"/><geom geom="head" sidesite="above"/><site site="deltoid"/>
    </spatial>
    <spatial name="free" stiffness="20" range="0 0.27"><site site="back"/><geom geom="head"/><site site="pit"/></spatial>
    <spatial name="biceps">
      <site site="biceps"/><geom geom="elbow" sidesite="over"/><site site="radius"/>
      <pulley divisor="2"/>
      <site site="deltoid"/><geom geom="elbow"/><site site="ulna"/><site site="wrist"/>
    </spatial>
    <spatial name="threaded" damping="0.3">
      <site site="pit"/><geom geom="ring" sidesite="eye"/><site site="ulna"/>
      <geom geom="bead" sidesite="core"/><site site="wrist"/>
    </spatial>
    <spatial name="chain" armature="0.1"><site site="back"/><site site="tip"/><site site="wrist"/></spatial>
    <fixed name="gears" armature="0.01"><joint joint="elbow" coef="0.5"/><joint joint="reach" coef="3"/></fixed>
  </tendon>
  <actuator>
    <muscle tendon="deltoid" lengthrange="0.2 0.3" force="40"/>
    <muscle tendon="biceps" lengthrange="0.39 0.5" scale="60" tausmooth="0.4" vmax="4"/>
    <muscle tendon="threaded" lengthrange="0.25 0.36" force="10" range="0.4 1.5" fpmax="0.5"/>
    <general joint="fin" gear="0.05" lengthrange="-0.03 0.03" gaintype="muscle" gainprm="0.75 1.05 5 1 0.5 1.6 1.5 1.3 1.2"
             biastype="affine" biasprm="0.1 -2 -1"/>
    <general joint="toe" gear="0.05" lengthrange="-0.01 0.01" dyntype="muscle" dynprm="0.02 0.05" actearly="true"
             biastype="muscle" biasprm="0.75 1.05 2 1 0.5 1.6 1.5 1.3 1.2"/>
    <position name="piston" cranksite="tip" slidersite="cylinder" cranklength="0.16" gear="1.5" kp="3" kv="0.5"/>
    <motor tendon="gears" gear="0.3" armature="0.02"/>
    <adhesion name="suction" body="gecko" gain="10" ctrlrange="0 1"/>
  </actuator>
  <sensor>
    <force site="radius"/><torque site="deltoid"/><tendonvel tendon="biceps"/>
    <actuatorvel actuator="suction"/><actuatorvel actuator="piston"/><e_kinetic/><force site="toe"/>
  </sensor>
</mujoco>
