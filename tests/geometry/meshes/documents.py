"""Small mesh files of polygons, in each format that has them."""


def _spaced(rows):
    return [" ".join(map(str, row)) for row in rows]


def obj(vertices, polygons):
    faces = _spaced([k + 1 for k in polygon] for polygon in polygons)
    return "\n".join([*(f"v {x}" for x in _spaced(vertices)), *(f"f {x}" for x in faces)])


def _lists(vertices, polygons):
    return "\n".join([*_spaced(vertices), *_spaced([len(polygon), *polygon] for polygon in polygons)])


def off(vertices, polygons):
    return f"OFF\n{len(vertices)} {len(polygons)} 0\n{_lists(vertices, polygons)}"


def ply(vertices, polygons):
    return f"""ply
format ascii 1.0
element vertex {len(vertices)}
property double x
property double y
property double z
element face {len(polygons)}
property list uchar int vertex_indices
end_header
{_lists(vertices, polygons)}"""


def dae(vertices, polygons, tag="polylist"):
    """Red, and with a texture coordinate after each corner."""
    corners = [" ".join(f"{k} 0" for k in polygon) for polygon in polygons]
    if tag == "polylist":
        lists = f"<vcount>{' '.join(str(len(x)) for x in polygons)}</vcount><p>{' '.join(corners)}</p>"
    else:
        lists = "".join(f"<p>{x}</p>" for x in corners)
    return f"""<COLLADA xmlns="http://www.collada.org/2005/11/COLLADASchema" version="1.4.1">
<library_effects><effect id="effect"><profile_COMMON><technique sid="t">
<lambert><diffuse><color>1 0 0 1</color></diffuse></lambert>
</technique></profile_COMMON></effect></library_effects>
<library_materials><material id="red"><instance_effect url="#effect"/></material></library_materials>
<library_geometries><geometry id="shape"><mesh>
<source id="points"><float_array id="xyz">{" ".join(_spaced(vertices))}</float_array>
<technique_common><accessor source="#xyz" stride="3"><param name="X"/><param name="Y"/><param name="Z"/>
</accessor></technique_common></source>
<source id="map"><float_array id="st">0.5 0.5</float_array>
<technique_common><accessor source="#st" stride="2">
<param name="S"/><param name="T"/></accessor></technique_common></source>
<vertices id="vertices"><input semantic="POSITION" source="#points"/></vertices>
<{tag} count="{len(polygons)}" material="paint"><input semantic="VERTEX" source="#vertices" offset="0"/>
<input semantic="TEXCOORD" source="#map" offset="1"/>{lists}</{tag}></mesh></geometry></library_geometries>
<library_visual_scenes><visual_scene id="all"><node id="node"><instance_geometry url="#shape"><bind_material>
<technique_common><instance_material symbol="paint" target="#red"/></technique_common></bind_material>
</instance_geometry></node></visual_scene></library_visual_scenes>
<scene><instance_visual_scene url="#all"/></scene></COLLADA>"""
