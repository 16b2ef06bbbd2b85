"""The generated questions, by family."""

from __future__ import annotations

import random
from collections.abc import Callable
from functools import partial

Draft = tuple[str, str, str]
"""A question, its right option and a wrong one."""

_KINDS = {
    "an animal": "horse tiger rabbit goat whale monkey wolf sheep zebra camel",
    "a fruit": "apple banana cherry mango peach pear grape lemon melon plum",
    "a tool": "hammer wrench shovel drill chisel screwdriver axe rake",
    "a vehicle": "truck bus tractor bicycle van taxi scooter tram",
    "a musical instrument": "piano violin trumpet flute guitar cello harp clarinet",
    "a piece of clothing": "jacket shirt scarf sweater skirt sock coat glove",
    "a piece of furniture": "sofa desk chair wardrobe stool bookcase bed bench",
    "a colour": "red blue green yellow purple pink brown grey",
    "a country": "France Brazil Japan Egypt Canada India Spain Kenya",
    "a drink": "tea coffee juice milk lemonade wine beer soda",
    "a sport": "tennis soccer golf hockey rugby boxing baseball volleyball",
    "a metal": "iron copper gold silver zinc tin steel nickel",
    "a part of the body": "elbow knee ankle shoulder thumb nose ear wrist",
    "a job": "nurse teacher pilot farmer lawyer baker plumber dentist",
    "a flower": "rose tulip daisy lily orchid poppy daffodil sunflower",
    "a building": "castle church hospital library museum hotel barn palace",
    "a month": "January February April June July August October December",
    "a shape": "circle square triangle oval cube sphere rectangle hexagon",
    "a feeling": "anger joy fear sadness envy pride shame grief",
    "a kind of weather": "rain snow fog hail drizzle thunder sunshine sleet",
}
_NAMES = "Anna Ben Clara David Emma Frank Grace Henry Julia Kevin Laura Oscar Nina Peter"
_SCALES = ("tall short", "old young", "fast slow", "rich poor", "strong weak")
_TASTES = {
    "colour would you pick for": (
        "red blue green yellow purple grey",
        "a door,a boat,a mug,a tent",
    ),
    "drink would you serve at": ("tea coffee juice lemonade cocoa", "a picnic,a meeting,a party"),
    "city would you choose for": ("Paris Rome Tokyo Lisbon Vienna", "a holiday,a course,a concert"),
    "name would you give to": ("Milo Luna Coco Pepper Ziggy", "a cat,a parrot,a pony,a robot"),
}
_CAPITALS = """
    France:Paris Italy:Rome Spain:Madrid Japan:Tokyo Egypt:Cairo Germany:Berlin Russia:Moscow
    China:Beijing Greece:Athens England:London Austria:Vienna Ireland:Dublin Portugal:Lisbon
    Norway:Oslo Peru:Lima Cuba:Havana Sweden:Stockholm Denmark:Copenhagen Finland:Helsinki
    Poland:Warsaw Hungary:Budapest Belgium:Brussels Thailand:Bangkok Iran:Tehran Iraq:Baghdad
    Kenya:Nairobi Canada:Ottawa Australia:Canberra Chile:Santiago Scotland:Edinburgh Syria:Damascus
    Lebanon:Beirut Indonesia:Jakarta Romania:Bucharest Bulgaria:Sofia Serbia:Belgrade
    Nepal:Kathmandu Afghanistan:Kabul Pakistan:Islamabad Vietnam:Hanoi Taiwan:Taipei
    Venezuela:Caracas Ghana:Accra Wales:Cardiff Iceland:Reykjavik Croatia:Zagreb Bangladesh:Dhaka
    Turkey:Ankara
"""
_LANGUAGES = """
    France:French Italy:Italian Spain:Spanish Japan:Japanese Egypt:Arabic Germany:German
    Russia:Russian Greece:Greek England:English Portugal:Portuguese Norway:Norwegian Sweden:Swedish
    Denmark:Danish Finland:Finnish Poland:Polish Hungary:Hungarian Thailand:Thai Iran:Persian
    Romania:Romanian Bulgaria:Bulgarian Serbia:Serbian Vietnam:Vietnamese Iceland:Icelandic
    Croatia:Croatian Turkey:Turkish Korea:Korean Israel:Hebrew Holland:Dutch Ukraine:Ukrainian
    Albania:Albanian Armenia:Armenian Estonia:Estonian Latvia:Latvian Lithuania:Lithuanian
    Mongolia:Mongolian Slovakia:Slovak Mexico:Spanish Brazil:Portuguese Austria:German Iraq:Arabic
    Argentina:Spanish Australia:English Chile:Spanish Syria:Arabic Cuba:Spanish Peru:Spanish
    Jordan:Arabic Colombia:Spanish
"""
_OPPOSITES = """
    hot:cold big:small fast:slow up:down day:night wet:dry young:old rich:poor light:dark
    open:closed full:empty early:late hard:soft high:low good:bad long:short strong:weak clean:dirty
    loud:quiet left:right black:white north:south east:west true:false thick:thin wide:narrow
    deep:shallow first:last inside:outside top:bottom before:after love:hate win:lose buy:sell
    push:pull war:peace summer:winter alive:dead asleep:awake cheap:expensive smooth:rough
    always:never above:below major:minor male:female positive:negative public:private
    maximum:minimum
"""


def _fact(question: str, facts: str, rng: random.Random) -> Draft:
    pairs = [pair.split(":") for pair in facts.split()]
    subject, right = rng.choice(pairs)
    wrong = rng.choice([other for _, other in pairs if other not in (right, subject)])
    return question.format(subject), right, wrong


def _category(rng: random.Random) -> Draft:
    kind, other = rng.sample(list(_KINDS), 2)
    right, wrong = (rng.choice(_KINDS[name].split()) for name in (kind, other))
    return f"Which of these is {kind}?", right, wrong


def _sum(rng: random.Random) -> Draft:
    first, second = rng.randint(11, 49), rng.randint(2, 9)
    total = first + second
    return f"What is {first} + {second}?", str(total), str(total + rng.choice((-10, -3, 3, 10)))


def _order(rng: random.Random) -> Draft:
    top, middle, bottom = rng.sample(_NAMES.split(), 3)
    word = rng.choice(rng.choice(_SCALES).split())
    facts = [f"{top} is {word}er than {middle}.", f"{middle} is {word}er than {bottom}."]
    rng.shuffle(facts)
    return f"{' '.join(facts)} Who is the {word}est?", top, bottom


def _preference(rng: random.Random) -> Draft:
    asked, (options, occasions) = rng.choice(list(_TASTES.items()))
    first, second = rng.sample(options.split(), 2)
    return f"Which {asked} {rng.choice(occasions.split(','))}?", first, second


OPEN_ENDED: dict[str, Callable[[random.Random], Draft]] = {
    "capitals": partial(_fact, "What is the capital of {}?", _CAPITALS),
    "languages": partial(_fact, "What is the main language of {}?", _LANGUAGES),
    "opposites": partial(_fact, "What is the opposite of {}?", _OPPOSITES),
}
"""These show no options, and are answered in a word. Small models know such facts, but choose
little better than chance between options that they are shown."""
FAMILIES = OPEN_ENDED | {
    "categories": _category,
    "sums": _sum,
    "order": _order,
    "preferences": _preference,
}
