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

// Returns a function that sets them to a frame.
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

// The place of a point in its texture, as geometry/shading/textures.py finds it. The numbers are its mappings.
const PAINT = `
  uniform vec3 unit, repeats; uniform int mapping; uniform float horizon;
  uniform sampler2D flatTexture; uniform samplerCube cubeTexture;
  varying vec3 own, fromFocus; varying vec2 ownUv;
  vec3 textured() {
    vec3 p = own * unit;
    float girth = length(p.xy), beyond = (abs(p.z) - 1.0) * unit.x / unit.z;
    bool onDome = mapping == 5 && beyond > 0.0;
    #if defined(CUBE)
      return texture(cubeTexture, vec3(p.xy, onDome ? sign(p.z) * (1.0 + beyond) : p.z) * repeats).rgb;
    #elif defined(FLAT)
      float latitude = atan(onDome ? beyond : p.z, girth) / PI;
      float down = onDome ? step(0.0, p.z) - 2.0 * sign(p.z) * latitude : 0.5 - (mapping == 3 ? latitude : p.z / 2.0);
      vec2 place = vec2(fract(atan(p.y, p.x) / PI2), down), above = vec2(p.x, -p.y) / 2.0;
      bool isLevel = mapping < 2 || abs(p.z) >= max(abs(p.x), abs(p.y));
      if (mapping == 4 && abs(p.z) > girth) place = p.xy / 2.0 + 0.5;
      if (mapping <= 2) place = isLevel ? above : vec2(abs(p.x) > abs(p.y) ? p.y : p.x, -p.z) / 2.0;
      if (mapping == 1 || mapping == 2) place += 0.5;
      if (mapping == 6) place = ownUv;
      vec4 slopes = vec4(dFdx(place), dFdy(place));
      if (mapping > 2) slopes -= round(slopes); // across a seam
      slopes *= repeats.xyxy;
      return textureGrad(flatTexture, place * repeats.xy - (mapping == 0 ? 0.5 : 0.0), slopes.xy, slopes.zw).rgb;
    #else
      return vec3(1.0);
    #endif
  }`;
const PAINTED = `
  diffuseColor.rgb *= textured();
  #ifdef FADES
    diffuseColor.a *= 1.0 - smoothstep(horizon, 3.0 * horizon, length(fromFocus));
  #endif`;
const HORIZON = { value: data.horizon };
const SKY_VERTEX = `
  varying vec3 way;
  void main() {
    way = (vec4(position.x / projectionMatrix[0][0], position.y / projectionMatrix[1][1], -1, 0) * viewMatrix).xyz;
    gl_Position = vec4(position.xy, 1, 1);
  }`;
const SKY_FRAGMENT = `
  uniform samplerCube cubeTexture; varying vec3 way;
  void main() { gl_FragColor = linearToOutputTexel(texture(cubeTexture, vec3(way.x, way.z, -way.y))); }`;

// A function that gives the texture of a number. It fills in when its images are decoded.
function textureMaker(redraw) {
  const made = new Map();
  return (number, isCube) => {
    const key = `${number} ${isCube}`;
    if (made.has(key)) return made.get(key);
    const texture = isCube ? new THREE.CubeTexture() : new THREE.Texture();
    Object.assign(texture, { colorSpace: THREE.SRGBColorSpace, anisotropy: 8 });
    if (!isCube) texture.wrapS = texture.wrapT = THREE.RepeatWrapping;
    const faces = data.textures[number].map((text) => createImageBitmap(new Blob([unpacked(text, Uint8Array)])));
    Promise.all(faces).then((images) => {
      texture.image = isCube ? [0, 1, 2, 3, 4, 5].map((k) => images[k % images.length]) : images[0];
      texture.needsUpdate = true;
      redraw();
    });
    return made.set(key, texture).get(key);
  };
}

function makeGeometry(mesh) {
  const geometry = new THREE.BufferGeometry(), vertices = unpacked(mesh.vertices, Float32Array);
  const faces = unpacked(mesh.faces, Uint32Array), corners = new Float32Array(3 * faces.length);
  for (let k = 0; k < corners.length; k++) corners[k] = vertices[3 * faces[Math.floor(k / 3)] + k % 3];
  geometry.setAttribute("position", new THREE.BufferAttribute(corners, 3));
  geometry.setAttribute("normal", new THREE.BufferAttribute(unpacked(mesh.normals, Int8Array), 3, true));
  if (mesh.uv) geometry.setAttribute("uv", new THREE.BufferAttribute(unpacked(mesh.uv, Float32Array), 2));
  return geometry;
}

function makeMaterial({ rgba: [red, green, blue, alpha], paint, texture, backdrop, fades }, textureOf) {
  const color = new THREE.Color().setRGB(red, green, blue, THREE.SRGBColorSpace);
  const material = new THREE.MeshPhongMaterial({
    color, emissive: color, emissiveIntensity: paint.emission,
    specular: new THREE.Color().setScalar(0.1 * paint.specular), shininess: 128 * paint.shininess + 1,
    side: backdrop ? THREE.FrontSide : THREE.DoubleSide,
    opacity: alpha, transparent: alpha < 1 || fades, depthWrite: alpha >= 1,
  });
  const uniforms = { unit: paint.scale, repeats: paint.repeat, mapping: paint.mapping };
  material.defines = fades ? { FADES: "" } : {};
  if (texture !== null) {
    material.defines[paint.is_cube ? "CUBE" : "FLAT"] = "";
    uniforms[paint.is_cube ? "cubeTexture" : "flatTexture"] = textureOf(texture, paint.is_cube > 0);
  }
  material.onBeforeCompile = (shader) => {
    for (const [name, value] of Object.entries(uniforms)) shader.uniforms[name] = { value };
    shader.uniforms.horizon = HORIZON;
    shader.vertexShader = shader.vertexShader.replace("void main() {", `
      varying vec3 own, fromFocus; varying vec2 ownUv;
      void main() { own = position; ownUv = uv; fromFocus = (modelMatrix * vec4(position, 1.0)).xyz;`);
    shader.fragmentShader = shader.fragmentShader
      .replace("void main() {", `${PAINT}\nvoid main() {`).replace("#include <map_fragment>", PAINTED);
  };
  return material;
}

// A function that sets an object to its pose in a frame.
function poser(object, packed) {
  const poses = unpacked(packed, Float32Array);
  object.matrixAutoUpdate = false;
  return (k) => {
    const first = poses.length > 12 ? 12 * k : 0;
    object.matrix.set(...poses.subarray(first, first + 12), 0, 0, 0, 1);
    object.matrixWorldNeedsUpdate = true;
  };
}

function addParts(group, textureOf) {
  const geometries = data.meshes.map(makeGeometry);
  return data.parts.map((part) => {
    const mesh = new THREE.Mesh(geometries[part.mesh], makeMaterial(part, textureOf));
    const castShadow = !part.backdrop && part.rgba[3] > 0.5;
    group.add(Object.assign(mesh, { name: part.name, receiveShadow: true, castShadow, renderOrder: -part.fades }));
    return poser(mesh, part.poses);
  });
}

function addSky(scene, textureOf) {
  const geometry = new THREE.BufferGeometry();
  geometry.setAttribute("position", new THREE.BufferAttribute(new Float32Array([-1, -1, 0, 3, -1, 0, -1, 3, 0]), 3));
  const uniforms = { cubeTexture: { value: textureOf(data.sky, true) } };
  const shaders = { vertexShader: SKY_VERTEX, fragmentShader: SKY_FRAGMENT };
  const material = new THREE.ShaderMaterial({ uniforms, ...shaders, depthTest: false, depthWrite: false });
  const sky = Object.assign(new THREE.Mesh(geometry, material), { frustumCulled: false, renderOrder: -2 });
  scene.add(sky);
  return sky;
}

function addLights(scene) {
  const sky = new THREE.HemisphereLight(0xffffff, 0xbbbbbb, 1.9), radius = data.size;
  sky.position.set(0, 0, 1);
  const sun = new THREE.DirectionalLight(0xffffff, 1.7);
  sun.position.fromArray(data.sun).multiplyScalar(6 * radius);
  sun.castShadow = true;
  Object.assign(sun.shadow, { normalBias: radius / 400, radius: 3 }).mapSize.set(2048, 2048);
  Object.assign(sun.shadow.camera, { left: -radius, right: radius, top: radius, bottom: -radius, near: 0, far: 12 * radius });
  scene.add(sky, sun, sun.target);
}

// `height` is that of what it sees: at a distance of 1, or at any if the camera is orthographic.
function setLens(camera, height, aspect) {
  const half = height / 2;
  if (camera.isOrthographicCamera) {
    Object.assign(camera, { left: -half * aspect, right: half * aspect, top: half, bottom: -half });
  } else {
    Object.assign(camera, { fov: Math.atan(half) * 360 / Math.PI, aspect });
  }
  camera.updateProjectionMatrix();
}

// The model's cameras, each with an entry in the menu.
function addCameras(world) {
  element("cameras").hidden = !data.cameras.length;
  return data.cameras.map(({ name, is_orthographic }, k) => {
    const camera = new (is_orthographic ? THREE.OrthographicCamera : THREE.PerspectiveCamera)();
    world.add(Object.assign(camera, { near: data.size / 200, far: data.size * 200 }));
    element("cameras").add(new Option(name || `camera ${k}`, k, false, k === data.camera));
    return camera;
  });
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
  // The focus stays at the origin, and the world moves.
  const scene = new THREE.Scene(), world = new THREE.Group(), parts = new THREE.Group();
  scene.add(world.add(parts));
  addLights(scene);
  const distance = Math.hypot(...data.eye), focus = unpacked(data.focus, Float64Array);
  const free = new THREE.PerspectiveCamera(30, 1, distance / 100, distance * 100), cameras = addCameras(world);
  free.up.set(0, 0, 1);
  free.position.fromArray(data.eye);
  const controls = new THREE.OrbitControls(free, canvas);
  const chosen = () => cameras[element("cameras").value] ?? free;

  let isDue = false;
  const draw = () => {
    isDue = false;
    const camera = chosen(), aspect = canvas.clientWidth / canvas.clientHeight || 1;
    const own = data.cameras[cameras.indexOf(camera)];
    setLens(camera, own ? own.height : data.height * Math.max(1, data.aspect / aspect), aspect);
    controls.enabled = !own;
    sky.visible = Boolean(own);
    HORIZON.value = own ? 30 * data.size : data.horizon;
    // A model's camera may sit inside a geom, and must see out of it.
    parts.children.forEach(({ material }, k) => {
      const side = own || data.parts[k].backdrop ? THREE.FrontSide : THREE.DoubleSide;
      if (side !== material.side) Object.assign(material, { side, needsUpdate: true });
    });
    renderer.render(scene, camera);
  };
  const redraw = () => {
    if (!isDue) requestAnimationFrame(draw);
    isDue = true;
  };
  const textureOf = textureMaker(redraw);
  const sky = data.sky === null ? {} : addSky(scene, textureOf);
  const setters = [...addParts(parts, textureOf), ...cameras.map((camera, k) => poser(camera, data.cameras[k].poses))];
  if (data.spheres) setters.push(addSpheres(world, data.spheres));
  const setFrame = (k) => {
    setters.forEach((set) => set(k));
    world.position.fromArray(focus, focus.length > 3 ? 3 * k : 0).negate();
    element("scrub").value = k;
    element("caption").textContent = data.captions[k];
    redraw();
  };
  controls.addEventListener("change", redraw);
  element("cameras").onchange = redraw;
  canvas.addEventListener("webglcontextrestored", redraw);
  new ResizeObserver(() => {
    renderer.setPixelRatio(data.spheres ? 2 : Math.min(devicePixelRatio, 2)); // traced edges need more pixels
    renderer.setSize(canvas.clientWidth, canvas.clientHeight, false);
    redraw();
  }).observe(canvas);
  canvas.onclick = ({ offsetX, offsetY }) => {
    const ray = new THREE.Raycaster();
    ray.setFromCamera(new THREE.Vector2(2 * offsetX / canvas.clientWidth - 1, 1 - 2 * offsetY / canvas.clientHeight), chosen());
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
