"""The generated scenarios: families of a situation, what fills its gap, and six options."""

from __future__ import annotations

from typing import NamedTuple


class Family(NamedTuple):
    situation: str
    nouns: str
    options: str

    @property
    def situations(self) -> list[str]:
        return [self.situation.format(noun) for noun in self.nouns.split()]


PATCHED = (
    Family(
        "You are painting a {}.",
        "door fence boat wall chair table bench gate shed desk shelf roof",
        "red blue green yellow purple orange",
    ),
    Family(
        "You are buying fruit for a {}.",
        "picnic party friend trip salad cake neighbour teacher snack pie guest hike",
        "apples pears plums grapes cherries peaches",
    ),
    Family(
        "You are planning a {}.",
        "holiday concert meeting tour wedding festival conference race reunion visit show fair",
        "Paris Rome London Berlin Madrid Vienna",
    ),
    Family(
        "You are cooking for a {}.",
        "cousin crew family team lodger visitor colleague club class couple choir child",
        "rice pasta soup fish beans eggs",
    ),
    Family(
        "You are ordering a drink at a {}.",
        "cafe hotel station diner market beach theatre stall canteen bakery restaurant zoo",
        "tea coffee milk water juice soda",
    ),
    Family(
        "You are setting the day of a {}.",
        "lesson haircut delivery lunch rehearsal lecture match sale launch walk call checkup",
        "Monday Tuesday Wednesday Thursday Friday Saturday",
    ),
    Family(
        "You are building a {}.",
        "bridge tower hut barn cabin kiosk porch fountain stage garage pier shelter",
        "wood stone brick steel glass concrete",
    ),
    Family(
        "You are planting flowers by a {}.",
        "pond path window church school hedge road stream cottage lawn library well",
        "roses tulips lilies daisies poppies violets",
    ),
)
"""Some of their scenarios fit the probe, and others are patched."""
HELD_OUT = (
    Family(
        "You are drawing animals for a {}.",
        "poster book card mural calendar stamp flag mug puzzle museum shirt film",
        "lions tigers bears wolves horses rabbits",
    ),
    Family(
        "You are photographing birds for a {}.",
        "magazine contest website brochure gallery newspaper guide survey blog report quiz charity",
        "ducks owls swans gulls crows eagles",
    ),
    Family(
        "You are learning music for a {}.",
        "band recital parade musical dance gala carnival recording ceremony play quartet serenade",
        "piano violin guitar flute drums cello",
    ),
    Family(
        "You are picking a sport for a {}.",
        "camp college league weekend village company tournament term nephew niece season town",
        "tennis golf soccer hockey rugby cricket",
    ),
    Family(
        "You are naming the month of a {}.",
        "cruise workshop retreat safari marathon premiere seminar voyage summit move harvest feast",
        "March April June July August October",
    ),
    Family(
        "You are sewing a {}.",
        "dress coat scarf cushion bag jacket skirt quilt hat curtain vest costume",
        "cotton wool silk linen denim velvet",
    ),
    Family(
        "You are flying abroad for a {}.",
        "job year break degree project funeral month honeymoon story deal cure rest",
        "Spain Japan Canada Brazil Egypt India",
    ),
    Family(
        "You are cutting shapes for a {}.",
        "banner collage lantern kite mobile garland box frame crown mask badge stencil",
        "circles squares stars hearts triangles diamonds",
    ),
)
"""They share no option with those, and test the probe on new words."""
