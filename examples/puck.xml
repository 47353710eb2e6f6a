<!-- A puck that slides in the plane, pushed along x and y. -->
<mujoco model="puck">
  <option timestep="0.02"/>
  <worldbody>
    <geom type="plane" size="0 0 1" contype="0" conaffinity="0"/>
    <body pos="0 0 0.5">
      <joint name="x" type="slide" axis="1 0 0" damping="3"/>
      <joint name="y" type="slide" axis="0 1 0" damping="3"/>
      <geom type="sphere" size="0.4" mass="1" condim="1"/>
    </body>
  </worldbody>
  <actuator>
    <motor joint="x" gear="9" ctrlrange="-1 1"/>
    <motor joint="y" gear="9" ctrlrange="-1 1"/>
  </actuator>
</mujoco>
