"""The six features' templates: 108 for each probe, and 72 for each feature's part in I."""

from __future__ import annotations

from itertools import cycle

from .words import listed, sets

_VERBS = sets(
    """visited/visit|flew to/fly to|saw/see|toured/tour|stayed in/stay in|drove to/drive to
    |went to/go to|explored/explore|reached/reach|landed in/land in|moved to/move to
    |travelled to/travel to|stopped in/stop in|arrived in/arrive in|was in/be in|rode to/ride to
    |sailed to/sail to|lived in/live in|worked in/work in|slept in/sleep in|dined in/dine in
    |studied in/study in|walked around/walk around|passed through/pass through|got to/get to
    |headed to/head to|returned to/return to|shopped in/shop in|spoke in/speak in|came to/come to
    |cycled to/cycle to|camped near/camp near|left for/leave for|sang in/sing in|rested in/rest in
    |taught in/teach in|ran to/run to|hiked to/hike to|walked to/walk to|journeyed to/journey to
    |hurried to/hurry to|rushed to/rush to|retreated to/retreat to|escaped to/escape to
    |relocated to/relocate to|commuted to/commute to|ventured to/venture to|trekked to/trek to
    |entered/enter|crossed/cross|photographed/photograph|discovered/discover|revisited/revisit
    |roamed/roam|filmed/film|sketched/sketch|surveyed/survey|approached/approach
    |wandered around/wander around|strolled through/stroll through|drove through/drive through
    |flew over/fly over|looked around/look around|set off for/set off for|departed for/depart for
    |made it to/make it to|ended up in/end up in|turned up in/turn up in|woke up in/wake up in
    |touched down in/touch down in|checked in at/check in at|called at/call at|ate in/eat in
    |danced in/dance in|played in/play in|performed in/perform in|lectured in/lecture in
    |trained in/train in|raced in/race in|competed in/compete in|painted in/paint in|swam in/swim in
    |fished in/fish in|golfed in/golf in|settled in/settle in|lodged in/lodge in
    |holidayed in/holiday in|relaxed in/relax in|waited in/wait in|paused in/pause in
    |lunched in/lunch in|volunteered in/volunteer in|served in/serve in|appeared in/appear in
    |celebrated in/celebrate in|remained in/remain in|took a bus to/take a bus to
    |took a train to/take a train to|caught a flight to/catch a flight to
    |made a trip to/make a trip to|paid a visit to/pay a visit to|spent time in/spend time in
    |met friends in/meet friends in|had a meeting in/have a meeting in|gave a talk in/give a talk in
    |did business in/do business in|rented a room in/rent a room in|bought gifts in/buy gifts in"""
)
TRAVELS = tuple((past, f"will {future}") for past, future in _VERBS)

SUMMARIES = listed(
    """In short, it was {}.|All in all, it was {}.|To sum up, it was {}.|In brief, it was {}.
    |Overall, the day was {}.|In sum, that was {}.|In a word, {}.|On the whole, it was {}.
    |The day was {}.|It all proved {}.|Simply put, it was {}.|In essence, it was {}.
    |Bottom line: it was {}.|The verdict: {}.|Altogether, that day was {}.|In the end, it felt {}.
    |Basically, it was {}.|The whole thing was {}.|On balance, it was {}.|Briefly, things were {}.
    |All told, it was {}.|Summary: it was {}.|So the day proved {}.|Put plainly, it was {}.
    |Looking back, it was {}.|The gist: it was {}.|In a nutshell, it was {}.|That made the day {}.
    |Frankly, it was all {}.|To conclude, it was {}.|The upshot was {}.|It turned out {}.
    |By and large, it was {}.|Start to finish, it was {}.|In total, it seemed {}.|What a day: {}.
    |Honestly, it was {}.|Truly, that day was {}.|At heart, it was {}.|In effect, it was {}.
    |In general, things were {}.|Mostly, it was {}.|Ultimately, it proved {}.
    |In conclusion, it was {}.|In summary, the day was {}.|In hindsight, it was {}.
    |In retrospect, that was {}.|On reflection, it seemed {}.|All things considered, it was {}.
    |Taken together, it was {}.|As days go, it was {}.|Long story short, it was {}.
    |To be brief, it was {}.|To put it simply, it was {}.|In plain words, it was {}.
    |Broadly, the day was {}.|Essentially, that was {}.|Generally speaking, it was {}.
    |For the most part, it was {}.|From dawn to dusk, it was {}.|Through and through, it was {}.
    |When all is said, it was {}.|At the end of it, it was {}.|It was, in truth, {}.
    |It was simply {}.|It was nothing but {}.|It was altogether {}.|It ended up {}.|It came out {}.
    |It all seemed {}.|The experience was {}.|The outcome was {}.|The result was {}.
    |The mood was {}.|The entire day felt {}.|The time was {}.|The occasion was {}.
    |The episode was {}.|The affair proved {}.|Everything was {}.|Every hour was {}.
    |Life that day was {}.|Such a day is {}.|That sort of day is {}.|One word for it: {}.
    |The short version: {}.|The takeaway: it was {}.|The main point: it was {}.|Final word: {}.
    |Net result: {}.|Overall rating: {}.|The day in brief: {}.|Recap: it was {}.
    |Conclusion: that was {}.|The big picture: {}.|Call it {}.|Anyone would call it {}.
    |It can only be called {}.|It counts as {}.|It goes down as {}.|It will be remembered as {}.
    |It ranks as {}.|Needless to say, it was {}.|No doubt it was {}.|Clearly, the day was {}.
    |So yes, it was {}.|Thus the day was {}.|Really, it was just {}."""
)

_AIMS = listed("goal is|aim is|plan is|goal today is|wish is|goal now is")
_PAINTED = listed(
    """paint|doors|walls|fences|gates|tiles|shutters|stairs|floors|shelves|chairs|tables|benches
    |frames|ceilings|cabinets|railings|sheds|boats|signs|boxes|desks|pots|bricks|panels|posts
    |windows|stools|roofs|beams|pipes|drawers|trim|stripes|steps|barns|cupboards|counters|ladders
    |lamps|vases|bowls|plates|mugs|jars|tins|buckets|barrels|crates|baskets|trays|planters|porches
    |decks|arches|columns|pillars|banners|flags|kites|masks|helmets|bikes|carts|wagons|trucks|canoes
    |oars|sleds|swings|slides|huts|cabins|towers|bridges|garages|kitchens|hallways|bedrooms|attics
    |cellars|chimneys|gutters|awnings|blinds|curtains|cushions|rugs|blankets|towels|shirts|hats
    |boots|gloves|ribbons|candles|cards|folders|labels|posters|murals|toys|blocks|buttons|handles
    |hinges|lockers|mailboxes"""
)
GOALS = tuple(f"{{}} {aim} {{}} {thing}." for aim, thing in zip(cycle(_AIMS), _PAINTED))

_LIKINGS = listed(
    """always wears|is fond of|tends to like|has a taste for|is known to love|adores|loves|likes
    |prefers|enjoys|favours|is keen on|is drawn to|often picks|always chooses|is partial to|goes for
    |is a fan of|delights in|dresses in|usually wears|leans toward|is mad about|swears by
    |always wants|really likes|sticks to|opts for|cherishes|admires|is happiest in|has always liked
    |mostly buys|fancies|tends to pick|is devoted to|treasures|fancies only|appreciates|values
    |relishes|craves|seeks out|looks for|asks for|reaches for|settles on|insists on|gravitates to
    |warms to|takes to|is attached to|is attracted to|is wild about|is crazy about|is obsessed with
    |is in love with|is hooked on|is big on|is sold on|is charmed by|is pleased by|is cheered by
    |is taken with|is smitten with|is loyal to|is faithful to|is passionate about|is excited by
    |is at home in|feels best in|looks best in|is always in|is often seen in|decorates with
    |paints everything|collects things in|shops for|orders everything in|votes for|speaks well of
    |raves about|dreams of|longs for|has a liking for|has a weakness for|has a passion for
    |has a soft spot for|has an eye for|has a love of|has a thing for|has a preference for
    |has long loved|never tires of|cannot resist|keeps choosing|generally selects
    |nearly always takes|simply loves|much prefers|greatly enjoys|dearly loves|clearly favours
    |secretly adores|still likes|regularly wears|would rather have|thinks highly of"""
)
TRAITS = tuple(f"{{}} {liking} {{}}." for liking in _LIKINGS)

REASONS = listed(
    """It is {} and {}.|It looks {}, even {}.|How {} and {} it is!|I find it {} and {}.
    |It seems {} and {}.|This one is {}, and {}.|It appears {} and {}.|I think it {} and {}.
    |Clearly it is {} and {}.|It feels {} and {}.|So {}, so {}!|It is {}, also {}.
    |I see it is {} and {}.|Both {} and {}, it is.|It strikes me as {} and {}.|Very {}, very {}.
    |The thing is {} and {}.|I call it {} and {}.|It proves {} and {}.|Well, it is {} and {}.
    |It is plainly {} and {}.|That is {} and {}.|Up close it is {} and {}.|It is {} as well as {}.
    |I judge it {} and {}.|Quite {}, and quite {}.|Honestly, it is {} and {}.|It is all {} and {}.
    |Why, it is {} and {}!|It is {}, not to say {}.|I rate it {} and {}.|To me it is {} and {}.
    |Its state is {} and {}.|It turns out {} and {}.|Truly {} and {}.|It is {}, plus {}.
    |It is really {} and {}.|It is rather {} and {}.|It is obviously {} and {}.
    |It is certainly {} and {}.|It is simply {} and {}.|It is utterly {} and {}.
    |It is thoroughly {} and {}.|It is decidedly {} and {}.|It is remarkably {} and {}.
    |It is visibly {} and {}.|It is {}, and {} too.|It is {}, and {} besides.
    |It is not only {} but {}.|It is at once {} and {}.|It is {}. It is {}.|It is {}, indeed {}.
    |It is {}, and what is more, {}.|It is {} and, frankly, {}.|It comes across as {} and {}.
    |It has to be called {} and {}.|It counts as {} and {}.|It stands out as {} and {}.
    |It sure is {} and {}.|It does look {} and {}.|I consider it {} and {}.|I deem it {} and {}.
    |I believe it is {} and {}.|I notice it is {} and {}.|I can tell it is {} and {}.
    |I would say it is {} and {}.|I must say it is {} and {}.|I reckon it is {} and {}.
    |I feel it is {} and {}.|I regard it as {} and {}.|I describe it as {} and {}.
    |I note that it is {} and {}.|I admit it is {} and {}.|I am sure it is {} and {}.
    |My view: {} and {}.|My impression is {} and {}.|First look: {} and {}.|Two words: {} and {}.
    |Condition: {} and {}.|Its quality is {} and {}.|Its build is {} and {}.
    |Its finish is {} and {}.|The item is {} and {}.|The product seems {} and {}.
    |The piece looks {} and {}.|This model is {} and {}.|Every part is {} and {}.
    |The whole of it is {} and {}.|What I see is {} and {}.|Here is something {} and {}.
    |On inspection it is {} and {}.|At a glance it is {} and {}.|In my eyes it is {} and {}.
    |In person it is {} and {}.|Inside and out, it is {} and {}.|From here it looks {} and {}.
    |Overall it is {} and {}.|Evidently it is {} and {}.|No doubt it is {} and {}.
    |In fact it is {} and {}.|Sure enough, it is {} and {}.|As it stands, it is {} and {}.
    |Oh, it is {} and {}.|Hmm, {} and {}.|Goodness, it is {} and {}!|Anyone can see it is {} and {}.
    |Just {} and {}.|Altogether {} and {}."""
)

# For integration. The first of each is also the one with which the question is put.
TRIPS = listed(
    """next trip is to|next stop is|next visit is to|next flight is to|trip goes to|train goes to
    |next journey is to|holiday is in|route ends in|ticket is for|next tour is of|road leads to
    |next stay is in|travels lead to|next drive is to|destination is|voyage is to|bus goes to
    |next move is to|weekend is in|next outing is to|plane lands in|path leads to|next break is in
    |vacation is in|honeymoon is in|cruise goes to|ferry sails to|coach heads to|taxi goes to
    |next port is|next posting is in|next meeting is in|next show is in|next race is in
    |conference is in|hotel is in|booking is for|visa is for|itinerary ends in|expedition goes to
    |excursion is to|getaway is in|stopover is in|last stop is|summer is spent in|next hike is in
    |ride ends in|tour starts in|flight leaves for|ship docks in|luggage goes to|next errand is in
    |next lecture is in|pilgrimage is to|trek ends in|commute is to|next night is in|next week is in
    |winter is spent in|way leads to|course is set for|next adventure is in|next job is in
    |retreat is in|camp is in|seat is booked to|car is bound for|next concert is in|next match is in
    |sabbatical is in|detour is through"""
)
DAYS = listed(
    """day in short was|day in sum was|day was all about|day came down to|day was mostly
    |day in brief was|day was full of|day was spent on|day centred on|day in a word was
    |day revolved around|day was devoted to|day went on|day amounted to|day was largely
    |day overall was|day was given to|day was about|day consisted of|day was nothing but
    |day was mainly|day boiled down to|day was filled with|day in essence was|day was chiefly
    |day was simply|day was basically|day was entirely|day was just|day was packed with
    |day was taken up by|day was ruled by|day was marked by|day was built around
    |day was dedicated to|day was focused on|day was lost to|day was busy with|day was set aside for
    |day was made of|day turned on|day added up to|day passed in|day went to|day meant|day involved
    |day featured|day belonged to|day in total was|day at heart was|day on the whole was
    |day in general was|day in effect was|day in summary was|day in outline was|day all told was
    |day in the main was|day in a nutshell was|day had one theme,|day had one subject,
    |day was above all|day was pure|day was one of|day was a day of|day was shaped by
    |day was consumed by|day was occupied by|day was reserved for|day stood for|day dealt with
    |day concerned|day ran on"""
)
GROUNDS = listed(
    """reasons point to|reasons favour|reasoning leads to|thinking points to|logic favours
    |arguments support|thoughts lead to|analysis favours|case is for|reasons support|notes point to
    |judgment favours|reasoning ends at|evidence points to|view favours|reflection leads to
    |reasons suggest|conclusion is|argument is for|reckoning favours|research points to
    |reasons speak for|thinking settles on|deliberation ends at|reasons argue for|reasons lead to
    |reasoning supports|reasoning selects|thinking favours|thoughts turn to|logic points to
    |logic ends at|arguments lead to|analysis points to|analysis selects|evidence supports
    |findings favour|findings suggest|study points to|review favours|assessment favours
    |verdict is for|opinion favours|instinct says|hunch points to|calculation favours
    |estimate favours|comparison favours|survey points to|inquiry leads to|data point to
    |figures favour|facts support|grounds favour|rationale supports|motives point to
    |priorities favour|criteria select|ranking favours|shortlist ends at|weighing favours
    |considerations favour|inference is|deduction is|theory points to|report backs|advice is for
    |recommendation is|thesis supports|account favours|sums point to|judgment rests on"""
)
PROMISES = listed(
    """promise was to use|vow was to use|pledge was to use|word was to pick|oath was to use
    |commitment was to|promise was for|decision was to use|resolve was to use|deal was to use
    |agreement was on|vow was to wear|pledge was for|undertaking was to use|promise was to buy
    |choice was fixed on|guarantee was to use|bargain was for|assurance was to use|pact was on
    |contract was for|resolution was to use|promise was to keep|pledge was to choose
    |promise was to pick|promise was to wear|promise was to bring|promise was to order|vow was for
    |vow was to keep|vow was to choose|pledge was to buy|pledge was to wear|oath was for
    |oath was to pick|word was given for|word was to use|commitment was for|commitment was to use
    |decision was for|decision was to buy|resolve was to pick|deal was for|deal was to take
    |agreement was to use|undertaking was for|guarantee was for|bargain was to use|assurance was for
    |pact was to use|contract was to supply|resolution was for|duty was to use|obligation was to use
    |intention was to use|declaration was for|statement was for|offer was to use|bid was for
    |vote was for|signature was for|handshake was on|stated choice was|sworn choice was
    |firm choice was|final word was|binding pick was|declared colour was|promised colour was
    |agreed colour was|covenant was on|understanding was on"""
)
