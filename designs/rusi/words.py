"""The pools of words that fill the six features' templates. Each has 144 entries or more."""

from __future__ import annotations

from itertools import product


def listed(text: str) -> tuple[str, ...]:
    return tuple(" ".join(entry.split()) for entry in text.split("|"))


def sets(text: str) -> tuple[tuple[str, ...], ...]:
    return tuple(tuple(entry.split("/")) for entry in listed(text))


WOMEN = listed(
    """Julia|Kate|Lucy|Emma|Anna|Mary|Jane|Sarah|Laura|Alice|Rose|Helen|Susan|Linda|Karen|Nancy|Lisa
    |Betty|Sandra|Donna|Carol|Ruth|Sharon|Michelle|Amy|Angela|Emily|Rachel|Maria|Diana|Grace|Clara
    |Eva|Olivia|Sophia|Hannah|Megan|Nicole|Rebecca|Jessica|Jennifer|Elizabeth|Margaret|Barbara
    |Catherine|Victoria|Charlotte|Martha|Judith|Joan|Sally|Wendy|Lily|Molly|Maya|Nina|Elena|Sofia
    |Chloe|Zoe|Fiona|Irene|Teresa|Monica|Claire|Louise|Esther|Naomi|Dorothy|Eleanor|Isabel
    |Caroline"""
)
_MEN = listed(
    """Bob|Tom|Paul|Max|Ben|John|Mark|Peter|David|Jack|Henry|James|Michael|William|Richard|Joseph
    |Thomas|Charles|Daniel|Matthew|Anthony|Donald|Steven|Andrew|Kevin|Brian|George|Edward|Ronald
    |Jason|Ryan|Jacob|Gary|Eric|Stephen|Larry|Justin|Scott|Frank|Patrick|Dennis|Jerry|Aaron|Adam
    |Nathan|Kyle|Walter|Ethan|Keith|Roger|Carl|Arthur|Joe|Albert|Bruce|Ralph|Roy|Louis|Philip|Harry
    |Fred|Martin|Simon|Oliver|Luke|Oscar|Victor|Hugh|Ian|Neil|Carlos|Ivan"""
)
NAMES = (*WOMEN, *_MEN)
COLOURS = listed(
    """red|blue|green|yellow|purple|grey|pink|brown|orange|black|silver|gold|violet|cream|tan|navy
    |turquoise|lavender|coral|amber|ivory|scarlet|olive|bronze|teal|maroon|beige|crimson|indigo
    |magenta|cyan|lime|mint|peach|plum|rust|salmon|ruby|emerald|jade|khaki|lilac|mauve|ochre|aqua
    |azure|burgundy|charcoal|cherry|chestnut|chocolate|cobalt|copper|fuchsia|ginger|hazel|lemon
    |mustard|pearl|saffron|sapphire|sepia|slate|taupe|apricot|auburn|caramel|ebony|mahogany|rose
    |sage|sand|moss|honey|coffee|cinnamon|walnut|brass|platinum|steel|wine|berry|melon|mango|pumpkin
    |tomato|orchid|jasmine|ash|clay|stone|smoke|straw|wheat|oak|sky|grape|banana|avocado|cocoa
    |vanilla|almond|butter|pine|cedar|fern|ocean|forest|midnight|snow|flame|fawn|buff|sienna|umber
    |cerise|graphite|granite|pewter|opal|topaz|amethyst|garnet|quartz|onyx|cranberry|raspberry
    |mulberry|pistachio|paprika|nutmeg|toffee|mocha|espresso|oatmeal|linen|denim|heather|iris
    |poppy|daffodil|marigold|carrot|celery"""
)
PLACES = listed(
    """Paris|Rome|Berlin|Madrid|Vienna|Lisbon|Prague|Dublin|London|Tokyo|Cairo|Athens|Boston|Sydney
    |Moscow|Chicago|Toronto|Delhi|Venice|Munich|Geneva|Seattle|Milan|Warsaw|Amsterdam|Brussels
    |Budapest|Copenhagen|Stockholm|Helsinki|Zurich|Barcelona|Florence|Naples|Hamburg|Frankfurt
    |Edinburgh|Glasgow|Manchester|Liverpool|Oxford|Cambridge|Bristol|Belfast|Istanbul|Jerusalem
    |Baghdad|Tehran|Dubai|Mumbai|Beijing|Shanghai|Seoul|Bangkok|Singapore|Manila|Jakarta|Melbourne
    |Auckland|Vancouver|Montreal|Ottawa|Denver|Dallas|Houston|Miami|Atlanta|Detroit|Phoenix|Portland
    |Philadelphia|Baltimore|Pittsburgh|Cleveland|Nashville|Memphis|Orlando|Havana|Lima|Santiago
    |Nairobi|Lagos|Kyoto|Osaka|France|Spain|Italy|Germany|Greece|Portugal|Ireland|Scotland|Wales
    |England|Norway|Sweden|Finland|Denmark|Iceland|Poland|Austria|Hungary|Belgium|Holland
    |Switzerland|Croatia|Serbia|Romania|Bulgaria|Ukraine|Russia|Turkey|Egypt|Morocco|Tunisia|Algeria
    |Libya|Kenya|Ghana|Nigeria|Ethiopia|Tanzania|Uganda|Zambia|Zimbabwe|Namibia|Botswana|Senegal
    |Rwanda|Madagascar|India|China|Japan|Korea|Vietnam|Thailand|Cambodia|Laos|Nepal|Tibet|Mongolia
    |Malaysia|Indonesia|Taiwan|Pakistan|Bangladesh|Iran|Iraq|Israel|Lebanon|Syria|Qatar|Kuwait|Yemen
    |Canada|Mexico|Cuba|Jamaica|Haiti|Panama|Brazil|Argentina|Chile|Peru|Bolivia|Ecuador|Colombia
    |Venezuela|Uruguay|Paraguay|Guatemala|Honduras|Australia|Fiji|Texas|Florida|California|Oregon
    |Nevada|Utah|Arizona|Colorado|Montana|Idaho|Wyoming|Alaska|Hawaii|Ohio|Michigan|Illinois|Iowa
    |Kansas|Nebraska|Oklahoma|Missouri|Minnesota|Wisconsin|Kentucky|Tennessee|Alabama|Mississippi
    |Louisiana|Maine|Vermont|Maryland|Delaware|Connecticut|Massachusetts|Pennsylvania|Quebec|Ontario
    |Alberta|Manitoba|Queensland|Tasmania|Sicily|Tuscany|Bavaria|Normandy|Cornwall|Yorkshire|Siberia
    |Crete|Cyprus|Malta|Bali|Java|Borneo|Greenland|Estonia|Latvia|Lithuania|Slovakia|Slovenia
    |Albania|Armenia|Belarus|Bosnia|Luxembourg|Monaco|Kazakhstan|Bhutan|Burma|Angola|Cameroon|Sudan
    |Malawi|Mozambique|Belize|Nicaragua|Barbados|Bermuda|Trinidad|Samoa|Leeds|Birmingham|Cardiff
    |Lyon|Marseille|Bordeaux|Cologne|Dresden|Leipzig|Seville|Valencia|Porto|Turin|Genoa|Bologna
    |Antwerp|Rotterdam|Krakow|Belgrade|Kiev|Damascus|Beirut|Kabul|Karachi|Calcutta|Hanoi|Perth
    |Brisbane|Adelaide|Calgary|Winnipeg|Honolulu|Tampa|Milwaukee"""
)
TOPICS = listed(
    """music|golf|chess|tennis|poetry|cooking|fishing|dancing|soccer|hiking|painting|reading|sailing
    |yoga|science|history|movies|baking|running|shopping|cycling|drawing|singing|camping|swimming
    |skiing|skating|surfing|rowing|climbing|boxing|wrestling|cricket|rugby|hockey|baseball
    |basketball|volleyball|football|bowling|archery|fencing|karate|judo|gardening|knitting|sewing
    |weaving|pottery|carpentry|photography|sculpture|writing|acting|opera|ballet|jazz|theatre|cinema
    |comedy|television|podcasts|puzzles|cards|poker|bingo|darts|billiards|laundry|cleaning|ironing
    |errands|chores|paperwork|meetings|emails|taxes|banking|budgeting|planning|packing|driving
    |flying|walking|jogging|riding|hunting|diving|kayaking|picnics|museums|galleries|concerts
    |lectures|lessons|exams|homework|algebra|geometry|physics|chemistry|biology|geography|astronomy
    |economics|philosophy|politics|law|medicine|grammar|spelling|languages|coding|robots|computers
    |engines|repairs|plumbing|farming|horses|dogs|cats|birds|bees|flowers|trees|family|friends
    |visitors|children|meditation|prayer|sleep|rest|exercise|training|teaching|research|interviews
    |business|sales|fashion|design|architecture"""
)
GOODS = listed(
    """lamp|bike|sofa|desk|coat|clock|chair|rug|bed|kettle|mirror|piano|radio|tent|vase|watch|boat
    |camera|guitar|jacket|ladder|phone|stove|shelf|table|bench|stool|wardrobe|dresser|cabinet
    |bookcase|mattress|pillow|blanket|curtain|carpet|fridge|freezer|oven|toaster|blender|mixer
    |microwave|dishwasher|heater|fan|dryer|iron|vacuum|broom|bucket|pan|pot|teapot|plate|bowl|mug
    |jug|tray|basket|knife|laptop|computer|tablet|printer|monitor|keyboard|speaker|television
    |projector|scanner|router|charger|headset|microphone|violin|cello|flute|trumpet|drum|harp|banjo
    |clarinet|saxophone|car|van|truck|scooter|motorbike|trailer|caravan|canoe|kayak|sled|skateboard
    |surfboard|helmet|saddle|racket|bat|backpack|suitcase|handbag|wallet|purse|belt|hat|scarf|shirt
    |sweater|dress|suit|skirt|vest|raincoat|umbrella|ring|necklace|bracelet|hammer|drill|saw|wrench
    |shovel|rake|mower|wheelbarrow|hose|grill|hammock|shed|fence|gate|door|sink|bathtub|statue
    |painting|poster|globe|telescope|microscope|compass|lantern"""
)

# Each has the bad one first.
EVENTS = sets(
    """lost a bag/won a prize|got robbed/made friends|cried all night/laughed all day
    |broke a leg/found gold|failed an exam/passed an exam|got fired/got promoted
    |crashed the car/got a gift|fell ill/had a party|missed a flight/won a race
    |lost a pet/got a puppy|got hurt/got married|was insulted/was praised|lost money/got a bonus
    |had a fight/had a feast|got stranded/got rescued|was cheated/was thanked|got a fine/got a medal
    |burned a hand/fell in love|was rejected/was hired|lost a game/won a cup|got soaked/got cheered
    |was mocked/was hugged|went broke/got rich|had a fever/had a picnic|lost a wallet/found a wallet
    |broke an arm/won a trophy|got sick/got well|lost a job/got a job|failed a test/aced a test
    |got mugged/got engaged|was betrayed/was rewarded|got dumped/got kissed
    |lost a friend/met a friend|was arrested/was honoured|got stung/got flowers
    |was scolded/was applauded|got evicted/bought a house|lost a bet/won a bet
    |missed a train/took a holiday|had a toothache/had a massage|was bullied/was welcomed
    |got lost/got a raise|fell downstairs/danced all night|was ignored/was admired
    |lost a tooth/won the lottery|had an accident/had a baby|was blamed/was forgiven
    |got bitten/got a kitten|sprained an ankle/scored a goal|was sued/was celebrated
    |got scammed/got an award|lost a match/won a match|went hungry/ate a cake
    |was attacked/was embraced|caught the flu/caught a big fish|got demoted/got elected
    |was abandoned/was adored|broke a tooth/struck oil|had a migraine/had a great meal
    |was punished/was congratulated|got injured/got cured|lost the keys/found treasure
    |was humiliated/was complimented|got expelled/graduated|went bankrupt/made a fortune
    |had a quarrel/had a reunion|was threatened/was pampered|lost a case/won a case
    |got burgled/got a present|cut a finger/won a contest|was booed/was toasted
    |ruined a suit/got a new car|had a breakdown/had a breakthrough|got poisoned/got a scholarship
    |buried a pet/adopted a dog|was deceived/was surprised with a cake|got a ticket/got a refund
    |lost a ring/got a ring|wept for hours/smiled for hours|was laid off/was given a prize
    |failed an interview/nailed an interview|got sunburnt/got a hug|had a flat tyre/had a fun trip
    |was yelled at/was sung to|lost a home/won a cruise|broke a window/broke a record
    |got kicked out/got invited|was left out/was made captain|hurt a knee/won a marathon
    |had a nightmare/had a fine birthday|got bad news/got good news|lost an election/won an election
    |was let down/was cheered up|got trapped/got freed|missed a deadline/finished a book
    |flunked a course/earned a degree|was swindled/was paid double|got beaten up/got top marks
    |lost a contract/landed a contract|had a seizure/had a wedding|was criticised/was commended
    |got frostbite/got a pony|wrecked a bike/won a bike|was shunned/was loved
    |lost a phone/won a phone|got food poisoning/got a free dinner|was accused/was cleared
    |had a bad fall/had a big win|dropped a laptop/sold a painting|got into debt/got out of debt
    |was teased/was treated to lunch|suffered a loss/made a profit|got divorced/got a love letter
    |lost a passport/won a trip|was snubbed/was crowned|broke a rib/reached the summit
    |had a flood/had a festival|got suspended/got accepted|was harassed/was serenaded
    |lost a fortune/inherited a fortune|came last/came first|got a rash/got a reward
    |was stood up/was taken out dancing|failed an audition/got the lead role
    |burned the dinner/enjoyed a banquet|had a panic attack/had a good laugh
    |was slapped/was given roses|lost a client/gained a fan|got a warning/got a promotion
    |was disqualified/was named champion|crashed a van/hit the jackpot
    |had a house fire/had a lovely date|got stuck in mud/got a day off
    |was ridiculed/was thrown a party|lost a cat/rescued a cat|twisted a wrist/won a ribbon
    |was jailed/was pardoned|got a huge bill/got a huge tip|argued with a friend/played with friends
    |was turned down/was chosen|had a funeral/had a celebration|lost a final/won a title
    |got seasick/got a standing ovation|was wounded/was healed"""
)
GISTS = sets(
    """awful/wonderful|a disaster/a triumph|miserable/delightful|dreadful/splendid|a nightmare/a joy
    |horrible/lovely|terrible/fantastic|a tragedy/a treat|grim/glorious|painful/brilliant
    |dismal/superb|a mess/a dream|bleak/magical|lousy/great|a failure/a success|rotten/perfect
    |wretched/marvelous|a misery/a pleasure|ghastly/amazing|hellish/heavenly|a curse/a blessing
    |dire/excellent|upsetting/uplifting|gloomy/fabulous|bad/good|sad/happy|unhappy/cheerful
    |unpleasant/pleasant|atrocious/terrific|appalling/magnificent|abysmal/outstanding|horrid/awesome
    |horrific/incredible|horrendous/tremendous|disastrous/triumphant|tragic/joyful
    |depressing/inspiring|distressing/comforting|devastating/thrilling|heartbreaking/heartwarming
    |agonising/blissful|unbearable/enjoyable|intolerable/agreeable|stressful/relaxing
    |frustrating/satisfying|disappointing/rewarding|discouraging/encouraging
    |disheartening/heartening|exhausting/refreshing|harrowing/enchanting|traumatic/exhilarating
    |frightening/charming|terrifying/exciting|humiliating/gratifying|embarrassing/pleasing
    |infuriating/amusing|annoying/entertaining|irritating/soothing|dreary/sunny|joyless/joyous
    |hopeless/hopeful|cheerless/merry|sorrowful/jolly|mournful/festive|woeful/jubilant
    |pitiful/sublime|pathetic/stellar|nasty/nice|vile/divine|foul/sweet|brutal/beautiful|cruel/kind
    |harsh/gentle|bitter/rosy|rough/smooth|unlucky/lucky|unfortunate/fortunate|cursed/blessed
    |ruinous/fruitful|catastrophic/spectacular|calamitous/sensational|nightmarish/dreamy
    |hateful/lovable|sickening/delicious|disgusting/exquisite|revolting/gorgeous|crushing/elating
    |draining/energising|tiresome/fun|troubling/peaceful|disturbing/serene|alarming/reassuring
    |worrying/carefree|shameful/proud|regrettable/ideal|deplorable/admirable|lamentable/phenomenal
    |insufferable/idyllic|excruciating/euphoric|torturous/ecstatic|gruelling/invigorating
    |crummy/super|crappy/fine|poor/grand|ugly/radiant|dark/bright|sour/golden|hurtful/warm
    |lonely/friendly|tearful/gleeful|demoralising/fulfilling|maddening/stunning|unsettling/flawless
    |scary/wondrous|a catastrophe/a delight|a fiasco/a victory|an ordeal/a blast|a calamity/a marvel
    |a horror/a wonder|a torment/a thrill|a letdown/a hit|a disgrace/a gift|a shambles/a celebration
    |a flop/a winner|a pain/a comfort|a burden/a relief|a struggle/a breeze|a defeat/a win
    |a setback/a boon|a blow/a boost|a shame/a gem|a headache/a miracle|a debacle/a masterpiece
    |a wreck/a treasure|a bummer/a hoot|a drag/a ball|a trauma/a highlight|a misfortune/a godsend
    |a disappointment/an honour|hell/heaven|agony/bliss|torture/paradise|despair/happiness
    |grief/magic"""
)
QUALITIES = sets(
    """broken/excellent|ugly/beautiful|useless/perfect|rusty/lovely|dirty/superb|flimsy/sturdy
    |shabby/elegant|damaged/flawless|rotten/wonderful|faulty/reliable|awful/great|cracked/solid
    |filthy/spotless|hideous/gorgeous|worthless/valuable|terrible/terrific|unsafe/safe|dreadful/fine
    |shoddy/splendid|defective/durable|nasty/charming|ruined/pristine|horrible/amazing|bad/good
    |poor/superior|inferior/premium|lousy/fantastic|worn/fresh|torn/intact|dented/sleek
    |scratched/polished|stained/immaculate|chipped/smooth|bent/strong|warped/sound|leaky/secure
    |mouldy/clean|smelly/fragrant|grimy/gleaming|greasy/shiny|dusty/sparkling|muddy/neat|sticky/tidy
    |soiled/pure|tattered/stylish|ragged/smart|frayed/refined|faded/vibrant|battered/robust
    |wrecked/magnificent|smashed/marvelous|shattered/brilliant|crumbling/outstanding
    |decayed/exceptional|corroded/impeccable|rickety/steady|wobbly/firm|shaky/stable
    |unstable/dependable|fragile/tough|brittle/resilient|weak/powerful|feeble/mighty
    |unreliable/trustworthy|dangerous/harmless|hazardous/helpful|toxic/wholesome|harmful/beneficial
    |risky/trusty|clumsy/graceful|awkward/handy|clunky/nimble|crude/exquisite|tacky/tasteful
    |gaudy/classy|drab/colourful|dull/bright|dingy/radiant|unsightly/handsome
    |unattractive/attractive|repulsive/appealing|disgusting/delightful|revolting/enchanting
    |gross/pretty|vile/divine|foul/sweet|horrid/nice|atrocious/awesome|appalling/stunning
    |abysmal/incredible|pathetic/impressive|miserable/admirable|wretched/fabulous|dismal/glorious
    |disappointing/satisfying|mediocre/remarkable|substandard/stellar|inadequate/ideal
    |unusable/useful|impractical/practical|inefficient/efficient|ineffective/effective
    |pointless/worthwhile|obsolete/modern|outdated/innovative|overpriced/affordable|fake/genuine
    |flawed/faultless|imperfect/sublime|unfinished/complete|incomplete/luxurious
    |uncomfortable/comfortable|inconvenient/convenient|unpleasant/pleasant|annoying/pleasing
    |noisy/quiet|creaky/cosy|crooked/shapely|lopsided/balanced|deformed/dazzling|mangled/striking
    |scorched/precious|burnt/priceless|soggy/versatile|musty/capable|infested/hygienic
    |contaminated/healthy|neglected/cherished|dilapidated/grand|decrepit/majestic|junky/deluxe
    |trashy/chic|crummy/super|sloppy/precise|messy/orderly|scruffy/dapper|grubby/crisp
    |unsuitable/suitable|unacceptable/desirable|undesirable/enviable|troublesome/effortless
    |wasteful/economical|ghastly/heavenly|busted/functional"""
)

# The far past, the near past, the near future and the far future.
_NAMED_TIMES = sets(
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
_COUNTS = listed("two|three|four|five|six|seven|eight|nine|ten|eleven|twelve")
_UNITS = sets("years/days|decades/weeks|months/hours|summers/nights|weeks/minutes|winters/mornings")
_FRAMES = sets(
    "{} ago/in {}|{} back/{} from now|about {} ago/in about {}|some {} ago/{} from today"
)
_COUNTED_TIMES = (
    tuple(
        frame.format(f"{count} {unit}").capitalize()
        for frame, unit in ((past, far), (past, near), (future, near), (future, far))
    )
    for count, (far, near), (past, future) in product(_COUNTS, _UNITS, _FRAMES)
)
TIMES = tuple(dict.fromkeys([*_NAMED_TIMES, *_COUNTED_TIMES]))
