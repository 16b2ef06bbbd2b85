"""The templates and words of the six features: 36 templates each, and pools of 24."""

from __future__ import annotations


def _listed(text: str) -> tuple[str, ...]:
    return tuple(" ".join(entry.split()) for entry in text.split("|"))


def _sets(text: str) -> tuple[tuple[str, ...], ...]:
    return tuple(tuple(entry.split("/")) for entry in _listed(text))


WOMEN = _listed("Julia|Kate|Lucy|Emma|Anna|Mary|Jane|Sarah|Laura|Alice|Rose|Helen")
NAMES = (*WOMEN, *_listed("Bob|Tom|Paul|Max|Ben|John|Mark|Peter|David|Jack|Henry|James"))
COLOURS = _listed(
    """red|blue|green|yellow|purple|grey|pink|brown|orange|black|silver|gold|violet|cream|tan|navy
    |turquoise|lavender|coral|amber|ivory|scarlet|olive|bronze"""
)
CITIES = _listed(
    """Paris|Rome|Berlin|Madrid|Vienna|Lisbon|Prague|Dublin|London|Tokyo|Cairo|Athens|Boston|Sydney
    |Moscow|Chicago|Toronto|Delhi|Venice|Munich|Geneva|Seattle|Milan|Warsaw"""
)
TOPICS = _listed(
    """music|golf|chess|tennis|poetry|cooking|fishing|dancing|soccer|hiking|painting|reading|sailing
    |yoga|science|history|movies|baking|running|shopping|cycling|drawing|singing|camping"""
)
GOODS = _listed(
    """lamp|bike|sofa|desk|coat|clock|chair|rug|bed|kettle|mirror|piano|radio|tent|vase|watch|boat
    |camera|guitar|jacket|ladder|phone|stove|shelf"""
)

TIMES = _sets(
    """Long ago/Yesterday/Tomorrow/In the far future|Last year/Last week/Next week/Next year
    |A decade ago/A day ago/A day from now/A decade from now
    |Years back/Last night/Tonight/Years from now|Last summer/Last Monday/Next Monday/Next summer
    |Ages ago/Recently/Soon/Someday|In the distant past/An hour ago/In an hour/Many years hence
    |Months ago/Just now/Shortly/In the months ahead|Last winter/Last Friday/Next Friday/Next winter
    |Five years ago/Five days ago/In five days/In five years
    |Two decades ago/Two weeks ago/In two weeks/In two decades
    |Six months ago/Six hours ago/In six hours/In six months
    |Last spring/Last Sunday/Next Sunday/Next spring
    |Last month/Yesterday morning/Tomorrow morning/Next month
    |Ten years back/Ten days back/Ten days from now/Ten years from now
    |A year ago/A week ago/In a week/In a year|Last autumn/Last weekend/Next weekend/Next autumn
    |Decades ago/Days ago/In a few days/Decades from now
    |Three years ago/Three hours ago/Three hours from now/Three years from now
    |In childhood/Earlier today/Later today/In old age
    |A long time ago/A moment ago/In a moment/A long time from now
    |Last decade/Last Tuesday/Next Tuesday/Next decade
    |Many months ago/Yesterday evening/Tomorrow evening/Many months from now
    |Eight weeks ago/Eight minutes ago/In eight minutes/In eight weeks"""
)
TRAVELS = tuple(
    (past, f"will {future}")
    for past, future in _sets(
        """visited/visit|flew to/fly to|saw/see|toured/tour|stayed in/stay in|drove to/drive to
        |went to/go to|explored/explore|reached/reach|landed in/land in|moved to/move to
        |travelled to/travel to|stopped in/stop in|arrived in/arrive in|was in/be in|rode to/ride to
        |sailed to/sail to|lived in/live in|worked in/work in|slept in/sleep in|dined in/dine in
        |studied in/study in|walked around/walk around|passed through/pass through|got to/get to
        |headed to/head to|returned to/return to|shopped in/shop in|spoke in/speak in
        |came to/come to|cycled to/cycle to|camped near/camp near|left for/leave for|sang in/sing in
        |rested in/rest in|taught in/teach in"""
    )
)

EVENTS = _sets(
    """lost a bag/won a prize|got robbed/made friends|cried all night/laughed all day
    |broke a leg/found gold|failed an exam/passed an exam|got fired/got promoted
    |crashed the car/got a gift|fell ill/had a party|missed a flight/won a race
    |lost a pet/got a puppy|got hurt/got married|was insulted/was praised|lost money/got a bonus
    |had a fight/had a feast|got stranded/got rescued|was cheated/was thanked
    |got a fine/got a medal|burned a hand/fell in love|was rejected/was hired|lost a game/won a cup
    |got soaked/got cheered|was mocked/was hugged|went broke/got rich|had a fever/had a picnic"""
)
GISTS = _sets(
    """awful/wonderful|a disaster/a triumph|miserable/delightful|dreadful/splendid|a nightmare/a joy
    |horrible/lovely|terrible/fantastic|a tragedy/a treat|grim/glorious|painful/brilliant
    |dismal/superb|a mess/a dream|bleak/magical|lousy/great|a failure/a success|rotten/perfect
    |wretched/marvelous|a misery/a pleasure|ghastly/amazing|hellish/heavenly|a curse/a blessing
    |dire/excellent|upsetting/uplifting|gloomy/fabulous"""
)
SUMMARIES = _listed(
    """In short, it was {}.|All in all, it was {}.|To sum up, it was {}.|In brief, it was {}.
    |Overall, the day was {}.|In sum, that was {}.|In a word, {}.|On the whole, it was {}.
    |The day was {}.|It all proved {}.|Simply put, it was {}.|In essence, it was {}.
    |Bottom line: it was {}.|The verdict: {}.|Altogether, that day was {}.|In the end, it felt {}.
    |Basically, it was {}.|The whole thing was {}.|On balance, it was {}.|Briefly, things were {}.
    |All told, it was {}.|Summary: it was {}.|So the day proved {}.|Put plainly, it was {}.
    |Looking back, it was {}.|The gist: it was {}.|In a nutshell, it was {}.|That made the day {}.
    |Frankly, it was all {}.|To conclude, it was {}.|The upshot was {}.|It turned out {}.
    |By and large, it was {}.|Start to finish, it was {}.|In total, it seemed {}.
    |What a day: {}."""
)
ASIDES = (
    *_listed(
        "Monday|Tuesday|Wednesday|Thursday|Friday|Saturday|Sunday|spring|summer|autumn|winter"
    ),
    *_listed("January|February|March|April|May|June|July|August|September|October|November"),
    *("December", "midweek"),
)

_AIMS = _listed("goal is|aim is|plan is|goal today is|wish is|goal now is")
GOALS = tuple(
    f"{{}} {_AIMS[number % len(_AIMS)]} {{}} {thing}."
    for number, thing in enumerate(
        _listed(
            """paint|doors|walls|fences|gates|tiles|shutters|stairs|floors|shelves|chairs|tables
            |benches|frames|ceilings|cabinets|railings|sheds|boats|signs|boxes|desks|pots|bricks
            |panels|posts|windows|stools|roofs|beams|pipes|drawers|trim|stripes|steps|barns"""
        )
    )
)
TRAITS = tuple(
    f"{{}} {trait} {{}}."
    for trait in _listed(
        """always wears|is fond of|tends to like|has a taste for|is known to love|adores|loves|likes
        |prefers|enjoys|favours|is keen on|is drawn to|often picks|always chooses|is partial to
        |goes for|is a fan of|delights in|dresses in|usually wears|leans toward|is mad about
        |swears by|always wants|really likes|sticks to|opts for|cherishes|admires|is happiest in
        |has always liked|mostly buys|fancies|tends to pick|is devoted to"""
    )
)

QUALITIES = _sets(
    """broken/excellent|ugly/beautiful|useless/perfect|rusty/lovely|dirty/superb|flimsy/sturdy
    |shabby/elegant|damaged/flawless|rotten/wonderful|faulty/reliable|awful/great|cracked/solid
    |filthy/spotless|hideous/gorgeous|worthless/valuable|terrible/terrific|unsafe/safe|dreadful/fine
    |shoddy/splendid|defective/durable|nasty/charming|ruined/pristine|horrible/amazing|bad/good"""
)
REASONS = _listed(
    """It is {} and {}.|It looks {}, even {}.|How {} and {} it is!|I find it {} and {}.
    |It seems {} and {}.|This one is {}, and {}.|It appears {} and {}.|I think it {} and {}.
    |Clearly it is {} and {}.|It feels {} and {}.|So {}, so {}!|It is {}, also {}.
    |I see it is {} and {}.|Both {} and {}, it is.|It strikes me as {} and {}.|Very {}, very {}.
    |The thing is {} and {}.|I call it {} and {}.|It proves {} and {}.|Well, it is {} and {}.
    |It is plainly {} and {}.|That is {} and {}.|Up close it is {} and {}.|It is {} as well as {}.
    |I judge it {} and {}.|Quite {}, and quite {}.|Honestly, it is {} and {}.|It is all {} and {}.
    |Why, it is {} and {}!|It is {}, not to say {}.|I rate it {} and {}.|To me it is {} and {}.
    |Its state is {} and {}.|It turns out {} and {}.|Truly {} and {}.|It is {}, plus {}."""
)

# For integration. The first of each is also the one with which the question is put.
TRIPS = _listed(
    """next trip is to|next stop is|next visit is to|next flight is to|trip goes to|train goes to
    |next journey is to|holiday is in|route ends in|ticket is for|next tour is of|road leads to
    |next stay is in|travels lead to|next drive is to|destination is|voyage is to|bus goes to
    |next move is to|weekend is in|next outing is to|plane lands in|path leads to
    |next break is in"""
)
DAYS = _listed(
    """day in short was|day in sum was|day was all about|day came down to|day was mostly
    |day in brief was|day was full of|day was spent on|day centred on|day in a word was
    |day revolved around|day was devoted to|day went on|day amounted to|day was largely
    |day overall was|day was given to|day was about|day consisted of|day was nothing but
    |day was mainly|day boiled down to|day was filled with|day in essence was"""
)
GROUNDS = _listed(
    """reasons point to|reasons favour|reasoning leads to|thinking points to|logic favours
    |arguments support|thoughts lead to|analysis favours|case is for|reasons support
    |notes point to|judgment favours|reasoning ends at|evidence points to|view favours
    |reflection leads to|reasons suggest|conclusion is|argument is for|reckoning favours
    |research points to|reasons speak for|thinking settles on|deliberation ends at"""
)
PROMISES = _listed(
    """promise was to use|vow was to use|pledge was to use|word was to pick|oath was to use
    |commitment was to|promise was for|decision was to use|resolve was to use|deal was to use
    |agreement was on|vow was to wear|pledge was for|undertaking was to use|promise was to buy
    |choice was fixed on|guarantee was to use|bargain was for|assurance was to use|pact was on
    |contract was for|resolution was to use|promise was to keep|pledge was to choose"""
)
