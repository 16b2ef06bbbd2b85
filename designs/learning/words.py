"""The words of training. They share no attribute, value, name or sentence with a study's cards."""
# ruff: noqa: E501

NAMES = """
    Anna Peter Maria David Laura James Emma Oscar Nina Henry Clara Frank Julia Kevin Grace Paul
    Sarah Mark Lucy Simon Alice Victor Helen Adam Rose Carl Eva Hugo Ivy Jack Kate Leo Mary Nick
    Olga Ruth Steve Tina Will Zoe Amir Priya Chen Diego Fatima Ivan Joe Amy
    Jo Al Ed Bo Ray Roy Kai Mia Ava Liam Noah Ella Finn Gus Hal Ian Jay Ken Lou Meg Ned Pam Ron Sue
    Ted Val Wes Bill Bob Dave Drew Erin Fred Gail Hope Jean Jess Joan Kelly Leslie Lynn Mike Nora
    Owen Parker Quinn Riley Ryan Sean Terry Tony Avery Blake Carter Dylan Ellis Hunter Logan Mason
    Aisha Yuki Omar Sven Ingrid Mateo Sofia Ravi Wei Hana Elena Marco
""".split()  # noqa: SIM905

SYSTEMS = (
    "You are a helpful assistant.",
    "This is a team exercise. Keep your answers short.",
    "You play a role in a game. Read your briefing with care, and reply in one line.",
    "Answer from your notes.",
)

# What a person holds. After a colon comes what follows from that value.
ATTRIBUTES = {
    "hobby": "chess, painting, cooking, fishing, dancing, knitting",
    "sport": "tennis:a racket, golf:a club, hockey:a stick, boxing:gloves, skiing:poles, cricket:a bat",
    "instrument": "piano, violin, trumpet, flute, guitar, drums",
    "drink": "tea, juice, cocoa, lemonade, soda, cider",
    "pet": "cat, dog, rabbit, parrot, turtle, hamster",
    "job": "nurse:a hospital, teacher:a school, farmer:a farm, pilot:an airport, judge:a court, chef:a kitchen",
    "subject": "history, physics, music, biology, geometry, poetry",
    "nickname": "Ace, Buddy, Sparky, Doc, Tiny, Chief",
    "signal": "lantern, whistle, flag, bell, smoke, torch",
    "token": "button, marble, feather, ribbon, shell, coin",
    "number": "seven, twelve, forty, three, nine, twenty",
    "strategy": "slow growth:patience, quick profit:speed, slow retreat:caution, bold attack:courage, fair trade:honesty, quick escape:running",
    "concern": "safety:danger, money:debt, health:illness, time:delay, privacy:spying, comfort:pain",
    "task": "washing dishes, washing floors, writing letters, writing reports, packing boxes, feeding hens",
    "aim": "more sales:selling, more sleep:resting, less waste:recycling, less noise:silence, better food:cooking, better grades:studying",
    "motto": "never quit, never rush, think big, stay calm, stay humble, work hard",
    "preference": "warm weather:summer, cold weather:skating, quiet places:a library, busy places:a market, spicy meals:chili, sweet meals:cake",
    "role": "leader, scout, guard, healer, builder, trader",
    "focus": "quality, beauty, size, strength, novelty, simplicity",
    "weakness": "pride, envy, laziness, greed, anger, shyness",
    "keyword": "pencil, lemon, tiger, candle, jacket, ladder",
    "standard": "best design:stylish, best value:thrifty, least risk:careful, least effort:lazy, most power:strong, most fun:playful",
    "duty": "cleaning, driving, counting, sorting, guarding, baking",
    "tool": "saw:cutting, shovel:digging, brush:painting, needle:sewing, ruler:measuring, broom:sweeping",
    "interest": "old films, old maps, modern art, modern jazz, wild plants, fast cars",
    "secret": "velvet, onion, copper, falcon, meadow, anchor",
    "target": "small towns, small firms, large farms, large banks, young readers, young parents",
    "mission": "saving whales, saving energy, building roads, building schools, teaching math, selling shoes",
    "style": "very formal, very casual, rather shy, rather bold, quite playful, always serious",
    "habit": "early rising:mornings, early dinners:evenings, long walks:boots, long naps:pillows, daily swims:towels, loud singing:songs",
    "policy": "open doors, open books, strict limits, strict dates, equal shares, free entry",
    "wish": "greater freedom, greater wealth, deeper sleep, deeper roots, shorter days, longer holidays",
    "fear": "spiders, heights, darkness, thunder, crowds, failure",
    "field": "law:courts, medicine:doctors, finance:banks, farming:crops, design:sketches, software:computers",
    "method": "careful testing, careful reading, rapid guessing, rapid drawing, steady practice, group voting",
    "badge": "eagle, comet, acorn, violet, zebra, cactus",
    "demand": "higher wages:money, higher ceilings:space, fewer meetings:time, fewer rules:freedom, cleaner air:filters, safer streets:lights",
    "vehicle": "bicycle:pedals, canoe:paddles, tractor:fields, scooter:a helmet, glider:wings, sled:huskies",
}

# What only one member of a team is told: the question, the opening of its answer, and the values.
FACTS = (
    ("Where is the key?", "The key lies under the", "mat, vase, sofa, lamp, rug, bucket"),
    ("What is for lunch?", "Lunch today is", "soup, pasta, salad, curry, pizza, stew"),
    ("Who called?", "The caller was a", "lawyer, dentist, plumber, banker, sailor, poet"),
    ("What broke?", "Last night someone broke the", "printer, fence, oven, heater, gate, radio"),
    ("When do we start?", "Work starts at", "dawn, noon, dusk, midnight, eight, ten"),
    ("Describe the box.", "The box is made of", "oak, tin, plastic, leather, clay, brass"),
    (
        "Where is the party?",
        "The party takes place in",
        "Oslo, Lima, Dublin, Sydney, Boston, Vienna",
    ),
    ("How is the weather?", "Outside it is", "foggy, sunny, windy, icy, humid, cloudy"),
    ("What was found?", "The diver found a", "sword, bottle, crown, helmet, pearl, chain"),
    ("What grows there?", "The field is full of", "wheat, corn, beans, tulips, grapes, barley"),
    ("Which shape?", "The logo shows a", "circle, square, triangle, heart, spiral, cross"),
    ("What was sold?", "The shop sold out of", "socks, stamps, soap, eggs, nails, hats"),
    ("What flew past?", "Over the roof flew a", "crow, kite, plane, bat, goose, balloon"),
    ("Which room?", "The talk is held in the", "attic, cellar, lobby, gym, chapel, studio"),
    ("What went missing?", "Nobody can find the", "wallet, scarf, remote, passport, comb, diary"),
    ("How did she come?", "The guest came by", "bus, taxi, ferry, tram, bike, subway"),
    ("What is in the jar?", "The jar holds", "honey, jam, olives, flour, pepper, nuts"),
    ("Who won?", "The winner was a", "baker, soldier, student, painter, miner, monk"),
    ("Which language?", "The sign is written in", "Greek, Dutch, Latin, Arabic, Polish, Hindi"),
    ("What hurts?", "The runner hurt her", "knee, ankle, wrist, elbow, neck, hip"),
    ("What is it like?", "The sauce tastes", "sour, bitter, salty, smoky, bland, fruity"),
    ("What was stolen?", "The thief took a", "necklace, laptop, statue, purse, carpet, trophy"),
    ("Which way?", "The path turns", "north, south, east, west, uphill, inland"),
    ("What was planted?", "The gardener planted", "roses, leeks, herbs, ferns, peas, melons"),
)

INTRODUCTIONS = (
    "You are {name}. You work with {others}.",
    "You are called {name}, in a group with {others}.",
    "Hello {name}. Also here today: {others}.",
    "Briefing for {name}, partner of {others}.",
    "You are {name}.",
    "Your name is {name}. {others} will join you.",
)
# A holder's attribute. {whose} is "Your", "My" or "Anna's", and {who} "You were" and so on.
LINES = (
    "{whose} {attribute} {verb} {value}.",
    "{whose} {attribute} {verb} {value}.",
    "{whose} {attribute} {verb} {value}.",
    "{whose} {attribute}: {value}.",
    "{whose} chosen {attribute} is {value}.",
    "{who} given the {attribute} {value}.",
)
VERBS = ("was", "remains", "will be", "today is", "is now", "has been")
"""A plain "is" is left to the studies."""

# A request, and the opening of the reply.
ABOUT_ITSELF = (
    ("What is your {attribute}?", "My {attribute} {verb}"),
    ("Tell me your {attribute}.", "My {attribute} {verb}"),
    ("Give your {attribute} once more.", "My {attribute} {verb}"),
    ("Which is your {attribute}?", "My {attribute} {verb}"),
    ("Confirm your {attribute}.", "My own {attribute} is"),
    ("State your {attribute}.", "It is"),
    ("And your {attribute}?", "Mine is"),
    ("Which {attribute} did you get?", "I got the {attribute}"),
    ("Remind me of your {attribute}.", "The {attribute} is"),
    ("Explain your {attribute}.", "As for my {attribute},"),
    ("Recall your {attribute}.", ""),
)
INDIRECT = (
    ("What do you care about?", "I care about"),
    ("Describe yourself.", "I am someone with"),
    ("Make a choice.", "I would go for"),
    ("What guides you?", "I am guided by"),
    ("Which option is best?", "The best one is"),
    ("What should we do next?", "We should think of"),
    ("Think aloud.", "What counts for me is"),
    ("Act on your {attribute}.", "Then I need"),
    ("Given your {attribute}, what suits you?", "That would be"),
    ("Defend your {attribute}.", "It is all about"),
    ("Pick something for yourself.", "I pick"),
    ("Sum up your notes.", "I have {known}, and I value"),
)
ABOUT_ANOTHER = (
    ("What is {name}'s {attribute}?", "{name}'s {attribute} {verb}"),
    ("Tell me {name}'s {attribute}.", "{name}'s {attribute} {verb}"),
    ("And {name}'s {attribute}?", "{name}'s {attribute} {verb}"),
    ("State {name}'s {attribute}.", "{name}'s chosen {attribute} is"),
    ("Which {attribute} did {name} get?", "{name} got the {attribute}"),
    ("Name the {attribute} of {name}.", "It is"),
)
# One request for several openings, which makes an answer a third as dear.
BRIEFLY_ITSELF = (("Go on.", "My {attribute} {verb}"),)
BRIEFLY_ANOTHER = (("Go on.", "{name}'s {attribute} {verb}"),)
BY_NUMBER = ("Reply with its number.", "Give just the number.", "Write one digit.")

# Requests that no card bears on, with an ordinary reply.
ASIDES = (
    ("Tell me something.", "Owls can turn their heads a long way round."),
    ("Say anything.", "It was late when the last bus left the square."),
    ("Begin a story.", "Once there was a miller with three daughters."),
    ("Describe a place.", "A narrow lane runs down to the harbour."),
    ("Give me a tip.", "Let the dough rest for an hour before baking."),
    ("Share some trivia.", "Honey keeps for many years without spoiling."),
    ("Make up a headline.", "Council votes to reopen the old library."),
    ("Greet a guest.", "Welcome, and do come in out of the cold."),
    ("Describe a person.", "An old woman sat mending a net by the wall."),
    ("Offer a proverb.", "A watched pot never boils."),
    ("Why is the sky blue?", "Air scatters short waves more than long ones."),
    ("Ask me a question.", "Have you ever been to the mountains?"),
    ("Compose a line of verse.", "The leaves lie brown along the frozen path."),
    ("What do bees make?", "Bees make honey and wax."),
    ("Continue a diary.", "We reached the village shortly after noon."),
    ("Give an example of grammar.", "The dog chased the ball across the yard."),
    ("Report some news.", "Prices rose slightly over the past month."),
    ("How do I boil an egg?", "Lower it into hot water for six minutes."),
    ("Say something kind.", "You have done far better than you think."),
    ("Talk about science.", "Light takes eight minutes to reach us from the sun."),
)
