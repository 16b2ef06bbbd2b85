"""The materials of R/U/S/I that ship, and a small feature such as a user adds."""

from dataclasses import replace

from bridgelens.designs.rusi import Feature, Materials, Rusi, Scene

SHIPPED = {
    f"{name} {part}": materials
    for name, feature in Rusi.catalogue.items()
    for part, materials in vars(feature).items()
    if isinstance(materials, Materials)
}


def write(template, level, colours):
    right, wrong = (" no", " yes") if level else (" yes", " no")
    text = template.format(colours[0], colours[level])
    return Scene([f"{text} Compare."], "Compare", [("Alike?", right, wrong)])


def written(**changes):
    return lambda *given, **draws: replace(write(*given, **draws), **changes)


GOOD = {
    "variable": "sameness",
    "write": write,
    "templates": ["A {} hat, a {} coat.", "One {} car, one {} van.", "First {}, then {}."],
    "words": {"colours": ["red", "blue", "green", "pink"]},
}


def extended(name="sameness", **parts):
    class Extended(Rusi):
        catalogue = Rusi.catalogue | {name: Feature(**({"materials": Materials(**GOOD)} | parts))}

    return Extended(features=[name], probe_cases=4, depths=1)
