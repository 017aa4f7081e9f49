// Draws the scene that page.py describes. Whatever text it holds is only ever set as textContent.
"use strict";

const element = (id) => document.getElementById(id);
const data = JSON.parse(element("scene").textContent);
const count = data.captions.length;
const at = (frames, k) => frames[frames.length > 1 ? k : 0];

function unpacked(text, Type) {
  const raw = atob(text);
  const bytes = new Uint8Array(raw.length);
  for (let k = 0; k < raw.length; k++) bytes[k] = raw.charCodeAt(k);
  return new Type(bytes.buffer);
}

// Each sphere is one square that faces the eye, on which the exact surface is traced.
const SPHERE_VERTEX = `
  attribute vec3 place; attribute float rad; attribute float shade;
  uniform vec3 low, stride; uniform sampler2D palette;
  varying vec3 point, tint; flat varying vec4 ball;
  void main() {
    vec3 centre = (modelViewMatrix * vec4(low + stride * place, 1.0)).xyz;
    vec3 front = normalize(-centre), right = normalize(cross(vec3(0, 1, 0), front));
    ball = vec4(centre, rad);
    point = centre + rad * (position.x * right + position.y * cross(front, right) + front);
    tint = pow(texelFetch(palette, ivec2(shade, 0), 0).rgb, vec3(2.2));
    gl_Position = projectionMatrix * vec4(point, 1.0);
  }`;
const SPHERE_FRAGMENT = `
  uniform mat4 projectionMatrix;
  varying vec3 point, tint; flat varying vec4 ball;
  void main() {
    vec3 ray = normalize(point), miss = (dot(ray, ball.xyz) * ray - ball.xyz) / ball.w;
    if (dot(miss, miss) > 1.0) discard;
    vec3 normal = miss - ray * sqrt(1.0 - dot(miss, miss)), sun = vec3(0.45, 0.55, 0.7);
    vec4 clip = projectionMatrix * vec4(ball.xyz + ball.w * normal, 1.0);
    gl_FragDepth = 0.5 + 0.5 * clip.z / clip.w;
    float diffuse = 0.06 + 0.3 * max(-dot(normal, ray), 0.0) + 0.7 * max(dot(normal, sun), 0.0);
    float gloss = 0.25 * pow(max(dot(normal, normalize(sun - ray)), 0.0), 30.0);
    gl_FragColor = vec4(pow(tint * diffuse + gloss, vec3(1.0 / 2.2)), 1.0);
  }`;

// These two add their objects to the scene, and return a function that sets them to a frame.
function addSpheres(scene, spheres) {
  const geometry = new THREE.InstancedBufferGeometry();
  const square = new Float32Array([-1, -1, 0, 1, -1, 0, 1, 1, 0, -1, 1, 0]);
  geometry.setAttribute("position", new THREE.BufferAttribute(square, 3)).setIndex([0, 1, 2, 0, 2, 3]);
  geometry.instanceCount = spheres.count;
  const columns = [
    ["place", 3, spheres.r, spheres.short ? Uint16Array : Float32Array],
    ["rad", 1, spheres.rad, Float32Array],
    ["shade", 1, spheres.shade, Uint8Array],
  ];
  for (const [name, size] of columns) {
    geometry.setAttribute(name, new THREE.InstancedBufferAttribute(new Float32Array(size * spheres.count), size));
  }
  const palette = new THREE.DataTexture(new Uint8Array(spheres.palette.flatMap((rgb) => [...rgb, 255])), 256, 1);
  palette.needsUpdate = true;
  const uniforms = { low: { value: spheres.low }, stride: { value: spheres.step }, palette: { value: palette } };
  const shaders = { vertexShader: SPHERE_VERTEX, fragmentShader: SPHERE_FRAGMENT };
  const mesh = new THREE.Mesh(geometry, new THREE.ShaderMaterial({ uniforms, ...shaders }));
  mesh.frustumCulled = false;
  scene.add(mesh);
  return (k) => {
    for (const [name, , frames, Type] of columns) {
      geometry.attributes[name].set(unpacked(at(frames, k), Type)).needsUpdate = true;
    }
  };
}

function addParts(group) {
  const geometries = data.meshes.map((mesh) => {
    const geometry = new THREE.BufferGeometry();
    geometry.setAttribute("position", new THREE.BufferAttribute(unpacked(mesh.vertices, Float32Array), 3));
    geometry.setIndex(new THREE.BufferAttribute(unpacked(mesh.faces, Uint32Array), 1)).computeVertexNormals();
    return geometry;
  });
  const poses = data.parts.map((part) => unpacked(part.poses, Float32Array));
  for (const part of data.parts) {
    const [red, green, blue, opacity] = part.rgba;
    const material = new THREE.MeshLambertMaterial({
      color: new THREE.Color().setRGB(red, green, blue, THREE.SRGBColorSpace),
      flatShading: !data.meshes[part.mesh].smooth,
      side: part.backdrop ? THREE.FrontSide : THREE.DoubleSide,
      opacity, transparent: opacity < 1, depthWrite: opacity >= 1,
    });
    const options = { name: part.name, matrixAutoUpdate: false, receiveShadow: true, castShadow: !part.backdrop };
    group.add(Object.assign(new THREE.Mesh(geometries[part.mesh], material), options));
  }
  return (k) => group.children.forEach((mesh, n) => {
    const first = poses[n].length > 12 ? 12 * k : 0;
    mesh.matrix.set(...poses[n].subarray(first, first + 12), 0, 0, 0, 1);
    mesh.matrixWorldNeedsUpdate = true;
  });
}

function addLights(scene, centre, radius) {
  const sky = new THREE.HemisphereLight(0xffffff, 0xaaaaaa, 2.1);
  sky.position.set(0, 0, 1);
  const sun = new THREE.DirectionalLight(0xffffff, 1.3);
  sun.position.set(0.8, -0.6, 1.7).multiplyScalar(radius).add(centre);
  sun.target.position.copy(centre);
  sun.castShadow = !data.spheres;
  sun.shadow.normalBias = radius / 300;
  sun.shadow.mapSize.set(2048, 2048);
  Object.assign(sun.shadow.camera, { left: -radius, right: radius, top: radius, bottom: -radius, near: 0, far: 6 * radius });
  scene.add(sky, sun, sun.target);
}

// From the scene's angles, and just far enough to see all corners of its bounds.
function makeCamera(centre, radius, aspect) {
  const camera = new THREE.PerspectiveCamera(25, aspect, radius / 50, radius * 200);
  const [azimuth, elevation] = data.angles.map((degrees) => degrees * Math.PI / 180);
  const flat = Math.max(Math.cos(elevation), 1e-4);
  const front = new THREE.Vector3(flat * Math.cos(azimuth), flat * Math.sin(azimuth), Math.sin(elevation));
  camera.up.set(0, 0, 1);
  camera.lookAt(front.clone().negate());
  const slope = 0.9 * Math.tan(camera.fov * Math.PI / 360);
  const distances = [0, 1, 2, 3, 4, 5, 6, 7].map((k) => {
    const corner = new THREE.Vector3(...[0, 1, 2].map((axis) => data.bounds[(k >> axis) & 1][axis]));
    const { x, y, z } = corner.sub(centre).applyQuaternion(camera.quaternion.clone().invert());
    return z + Math.max(Math.abs(x) / aspect, Math.abs(y)) / slope;
  });
  camera.position.copy(centre).addScaledVector(front, Math.max(...distances, radius));
  return camera;
}

function addText() {
  element("title").textContent = data.title;
  element("play").hidden = element("scrub").hidden = count === 1;
  element("scrub").max = count - 1;
  if (!data.legend) return;
  ["label", "low", "high"].forEach((id, k) => { element(id).textContent = data.legend[k]; });
  const stops = data.spheres.palette.map((rgb) => `rgb(${rgb.map(Number)})`);
  element("ramp").style.background = `linear-gradient(to right, ${stops})`;
  element("legend").hidden = false;
}

function addPlayer(setFrame) {
  let start = null; // the time at which the first frame would have been shown, while playing
  const tick = () => {
    if (start === null) return;
    const k = Math.floor((performance.now() - start) * data.rate / 1000) % count;
    if (k !== Number(element("scrub").value)) setFrame(k);
    requestAnimationFrame(tick);
  };
  const play = (on) => {
    start = on ? performance.now() - 1000 * Number(element("scrub").value) / data.rate : null;
    element("play").textContent = on ? "Pause" : "Play";
    tick();
  };
  element("play").onclick = () => play(start === null);
  element("scrub").oninput = () => { play(false); setFrame(Number(element("scrub").value)); };
}

function main() {
  const canvas = document.querySelector("canvas");
  const renderer = new THREE.WebGLRenderer({ canvas, antialias: !data.spheres });
  renderer.shadowMap.enabled = true;
  renderer.setClearColor("#fbfaf7");
  const [low, high] = data.bounds.map((corner) => new THREE.Vector3(...corner));
  const centre = low.clone().lerp(high, 0.5), radius = low.distanceTo(high) / 2 || 1;
  const scene = new THREE.Scene(), world = new THREE.Group(), parts = new THREE.Group();
  scene.add(world.add(parts));
  addLights(scene, centre, radius);
  const setters = [addParts(parts), ...(data.spheres ? [addSpheres(world, data.spheres)] : [])];
  const shift = data.shift && unpacked(data.shift, Float32Array);
  const camera = makeCamera(centre, radius, canvas.clientWidth / canvas.clientHeight || 1.5);
  const controls = new THREE.OrbitControls(camera, canvas);
  controls.target.copy(centre);
  controls.update();

  let isDue = false;
  const redraw = () => {
    if (!isDue) requestAnimationFrame(() => { isDue = false; renderer.render(scene, camera); });
    isDue = true;
  };
  const setFrame = (k) => {
    setters.forEach((set) => set(k));
    if (shift) world.position.fromArray(shift, 3 * k).negate();
    element("scrub").value = k;
    element("caption").textContent = data.captions[k];
    redraw();
  };
  controls.addEventListener("change", redraw);
  canvas.addEventListener("webglcontextrestored", redraw);
  new ResizeObserver(() => {
    renderer.setPixelRatio(data.spheres ? 2 : Math.min(devicePixelRatio, 2)); // traced edges need more pixels
    renderer.setSize(canvas.clientWidth, canvas.clientHeight, false);
    camera.aspect = canvas.clientWidth / canvas.clientHeight || 1;
    camera.updateProjectionMatrix();
    redraw();
  }).observe(canvas);
  canvas.onclick = ({ offsetX, offsetY }) => {
    const ray = new THREE.Raycaster();
    ray.setFromCamera(new THREE.Vector2(2 * offsetX / canvas.clientWidth - 1, 1 - 2 * offsetY / canvas.clientHeight), camera);
    element("name").textContent = ray.intersectObjects(parts.children)[0]?.object.name ?? "";
  };
  addPlayer(setFrame);
  setFrame(0);
}

addText();
try {
  main();
} catch (error) {
  element("problem").textContent = `This page needs WebGL 2. ${error.message}`;
  throw error;
}
