export {
  BufferAttribute, BufferGeometry, Color, CubeTexture, DataTexture, DirectionalLight, DoubleSide, FrontSide, Group,
  HemisphereLight, InstancedBufferAttribute, InstancedBufferGeometry, Mesh, MeshPhongMaterial, OrthographicCamera,
  PerspectiveCamera, Raycaster, RepeatWrapping, SRGBColorSpace, Scene, ShaderMaterial, Texture, Vector2, WebGLRenderer,
} from "three";
export { OrbitControls } from "three/addons/controls/OrbitControls.js";
