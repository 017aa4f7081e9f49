export {
  BufferAttribute, BufferGeometry, Color, DataTexture, DirectionalLight, DoubleSide, FrontSide, Group,
  HemisphereLight, InstancedBufferAttribute, InstancedBufferGeometry, Mesh, MeshLambertMaterial,
  PerspectiveCamera, Raycaster, SRGBColorSpace, Scene, ShaderMaterial, Vector2, Vector3, WebGLRenderer,
} from "three";
export { OrbitControls } from "three/addons/controls/OrbitControls.js";
