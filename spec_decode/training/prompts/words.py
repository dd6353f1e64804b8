"""Word lists for keys and values."""

from typing import NamedTuple


def _split(text: str) -> list[str]:
    """Splits on whitespace; an underscore joins the words of one entry."""
    return [entry.replace("_", " ") for entry in text.split()]


class Domain(NamedTuple):
    """A topic, such as geometry or travel, with the words for its fields."""

    name: str
    subjects: list[str]
    measures: list[str]  # "label" or "label:unit"
    counts: list[str]  # things to count
    string_kinds: list[str]  # keys of STRINGS, or kinds that fields.py makes up, such as "date"


# Domains are separated by ";", and the fields of a `Domain` by "|".
_DOMAINS = """
math | polynomial sequence integral derivative equation matrix vector series factorial | coefficient exponent base
 lower_limit upper_limit constant tolerance start_value end_value a b c x y | terms steps digits roots iterations
 decimal_places | function variable method;
geometry | circle triangle rectangle cylinder sphere cone polygon prism ellipse | radius:cm height:meters width:inches
 length:feet base:cm diameter:mm angle:degrees perimeter:meters area side_length:cm volume | sides vertices points
 edges | unit shape color;
statistics | sample distribution regression survey experiment dice_roll | mean variance standard_deviation probability
 significance_level threshold median weight | trials successes samples observations groups outcomes | method dataset;
physics | particle projectile pendulum spring vehicle wave rocket planet | mass:kg velocity:m/s acceleration:m/s^2
 time:seconds distance:meters force:newtons frequency:Hz wavelength:nm energy:joules gravity friction speed:km/h |
 cycles collisions bodies | material unit direction;
electronics | circuit capacitor coil battery magnetic_field solenoid sensor | voltage:volts current:amperes
 resistance:ohms charge:coulombs power:watts capacitance:farads inductance:henries efficiency:percent | turns cells
 channels | material brand;
chemistry | solution gas reaction compound mixture molecule | concentration:mol/L pressure:atm temperature:kelvin
 volume:liters molar_mass:g/mol density ph entropy | moles atoms electrons bonds | substance element formula unit;
biology | cell population gene protein habitat ecosystem forest | growth_rate:percent lifespan:years biomass:kg
 mutation_rate allele_frequency area:acres | generations individuals offspring trees | species sequence organ country;
health | patient workout diet prescription appointment | weight:kg height:cm age:years dosage:mg heart_rate:bpm
 duration:minutes glucose_level | calories sessions doses repetitions | person condition gender activity_level date;
finance | loan investment mortgage stock bond portfolio account annuity | principal:dollars interest_rate:percent
 amount:dollars term:years revenue:dollars income:euros dividend yield:percent balance present_value tax_rate:percent |
 years payments shares periods months | company currency ticker frequency date;
travel | flight hotel trip train route booking rental_car tour | budget:dollars distance:miles duration:hours
 fare:euros rating | nights adults children passengers rooms stops days | city destination origin date room_type
 travel_class country;
law | case lawsuit contract patent ruling crime_report lawyer | fee:dollars damages:dollars penalty:euros
 sentence:months | witnesses claims pages hearings | court case_type person state year company date;
history | battle treaty empire dynasty monument invention election artifact | duration:years age:years
 territory:acres | casualties rulers sources votes | event country year person religion period;
music | song album concert chord melody playlist instrument | tempo:bpm duration:minutes ticket_price:dollars
 volume:decibels pitch:Hz | tracks notes beats tickets octaves | artist genre key instrument city title;
culture | movie book painting sculpture museum exhibition play | rating runtime:minutes width:inches price:euros |
 chapters reviews seats visitors copies | title author director medium language year city;
sport | match player team tournament season league athlete | score distance:km win_rate:percent average_speed:mph |
 goals games wins assists points rounds | team sport player league year date;
games | character level quest board_game deck card_game | damage health play_time:hours bet:dollars rating | players
 cards lives moves coins | game platform difficulty username;
cooking | recipe cake meal restaurant dish menu | cooking_time:minutes temperature:degrees sugar:grams protein:grams
 quantity:cups | servings calories eggs guests portions | ingredient cuisine diet dish city;
shopping | order product cart invoice shipment store subscription | price:dollars discount:percent weight:pounds
 total:euros shipping_cost:dollars | items units boxes results | product brand color size address email currency;
weather | forecast storm climate air_quality earthquake tide | temperature:degrees humidity:percent rainfall:mm
 wind_speed:km/h latitude longitude altitude:meters magnitude | days hours stations | location date country season;
database | table record query backup index user file server | timeout:seconds size:MB latency:ms memory:GB | rows
 columns retries replicas connections | table username file_format file_path status sort_order email;
property | house apartment office garden warehouse | rent:dollars floor_area:square_feet deposit:euros
 ceiling_height:meters | bedrooms bathrooms floors windows | location address owner state;
work | meeting employee project course ticket reminder | salary:dollars duration:minutes progress:percent grade |
 attendees tasks students credits | person department priority time date job_title email status
"""


def _parse_domain(text: str) -> Domain:
    name, *lists = text.split("|")
    return Domain(name.strip(), *map(_split, lists))


DOMAINS = [_parse_domain(text) for text in _DOMAINS.split(";")]

FIRST_NAMES = _split("""John Maria Wei Aisha Carlos Emma Liam Priya Olga Kenji Fatima David Sarah Noah Elena Omar Grace
    Lucas Hannah Ivan Mei James Sofia Daniel Amara Peter Nina Robert Alice Michael Jane Thomas Laura Ravi Chloe""")
LAST_NAMES = _split("""Smith Garcia Chen Khan Johnson Patel Brown Kim Silva Novak Tanaka Williams Rossi Miller Okafor
    Davis Nguyen Wilson Lopez Taylor Schmidt Anderson Dubois Clark Ivanov Lee Martin Walker Singh Evans Moore""")
CITIES = _split("""New_York Los_Angeles San_Francisco Chicago Boston Seattle Miami Houston Denver Austin London Paris
    Berlin Rome Madrid Tokyo Sydney Toronto Mumbai Cairo Lisbon Vienna Seoul Nairobi Dublin Oslo Beijing Lima Dubai
    Amsterdam Singapore Mexico_City Cape_Town San_Diego Atlanta Portland Barcelona Vancouver Bangkok""")
MONTHS = _split("January February March April May June July August September October November December")
ADJECTIVES = _split("Silent Golden Blue Hidden Last Northern Bright Wild Green Broken Little Royal Silver Lost Grand")
NOUNS = _split("River Garden Star Mountain Harbor Road Kingdom Forest Bridge Valley Ocean Tower Night Oak Maple Park")

# Values for each kind of string.
_STRINGS = """
function: x^2 3x+2 sin(x) 2x^3-x x**2+1 cos(x) exp(-x) log(x); variable: x y t z n;
method: linear exact simpson newton bayesian standard iterative; unit: meters inches cm feet metric imperial kg;
shape: round square oval flat curved; color: red blue green black white yellow purple orange;
dataset: sales census housing iris traffic exam_scores; material: copper steel aluminum glass wood water bronze;
direction: north south east west up down; brand: Samsung Sony Nike Bosch Canon Dell Toyota Adidas;
substance: water ethanol glucose methane ammonia sodium_chloride carbon_dioxide sulfuric_acid;
element: oxygen carbon iron helium gold nitrogen hydrogen; formula: H2O CO2 NaCl C6H12O6 NH3 CH4 H2SO4;
species: human mouse tiger gray_wolf bald_eagle blue_whale deer elephant; sequence: ATCG GGCTA TTAGGC ACGTAC CGATT;
organ: liver heart brain skin lung; condition: diabetes asthma migraine flu hypertension; gender: male female other;
country: France Japan Brazil Canada India Germany Italy Spain China Egypt Mexico Australia United_States Kenya;
activity level: sedentary light moderate active; currency: USD EUR GBP JPY CAD AUD INR;
company: Apple Google Microsoft Amazon Tesla Acme_Corp Siemens Netflix IBM; ticker: AAPL GOOG MSFT AMZN TSLA NFLX;
frequency: daily weekly monthly quarterly annually; room type: single double deluxe suite twin;
travel class: economy business first premium; court: Supreme_Court District_Court Court_of_Appeals High_Court;
case type: civil criminal family fraud theft; state: California Texas Florida New_York Ohio Oregon Illinois;
event: World_War_II French_Revolution Civil_War Battle_of_Hastings Moon_landing Treaty_of_Paris;
religion: Buddhism Christianity Islam Hinduism Judaism; period: ancient medieval Renaissance modern 19th_century;
genre: rock jazz pop classical blues country hip_hop; key: C_major A_minor G_major D_minor F_major;
instrument: piano guitar violin drums flute cello; medium: oil watercolor marble digital print;
language: English French Spanish German Japanese Italian; sport: soccer basketball tennis baseball cricket golf;
team: Lakers Real_Madrid Liverpool Yankees Chicago_Bulls Manchester_United Barcelona;
league: NBA NFL Premier_League La_Liga MLB; game: chess poker Minecraft Monopoly Tetris blackjack Fortnite;
platform: PC Xbox PlayStation Switch mobile; difficulty: easy medium hard expert;
ingredient: chicken tomato flour rice garlic cheese spinach chocolate; diet: vegan vegetarian gluten-free keto;
cuisine: Italian Mexican Thai Indian Chinese French; dish: lasagna pancakes sushi apple_pie curry pizza salad;
product: laptop headphones milk backpack running_shoes coffee_maker desk_lamp apples; size: small medium large;
season: spring summer autumn winter; table: users orders customers products logs employees;
file format: csv json pdf xml png; file path: data/input.csv report.pdf logs/app.log notes.txt;
status: active pending completed cancelled open closed; sort order: asc desc; priority: low medium high urgent;
department: sales marketing engineering finance support; job title: nurse engineer teacher designer manager analyst
"""
STRINGS = {kind.strip(): _split(values) for kind, values in (entry.split(":") for entry in _STRINGS.split(";"))}

MEASURE_PREFIXES = _split("initial final max min average total target expected base")
FLAG_VERBS = _split("include show return with check use")
FLAG_OBJECTS = _split("""details history summary metadata notes images totals warnings sources units comments statistics
    chart rounding cache alerts references breakdown description labels""")
STATES = _split("verified active available public approved archived featured complete confirmed urgent detailed")
CALCULATING_VERBS = _split("calculate compute estimate predict analyze simulate evaluate")
MANAGING_VERBS = _split("get find search create update fetch check compare list retrieve generate lookup")
RESULTS = _split("details info summary report stats data history status results")
TOPICS = _split("""photosynthesis inflation gravity recursion democracy evolution machine_learning climate_change DNA
    the_water_cycle compound_interest the_internet electricity the_immune_system plate_tectonics encryption sleep
    the_Roman_Empire jazz recycling black_holes supply_and_demand renewable_energy meditation cloud_computing""")
CODING_TASKS = _split("""reverses_a_string checks_if_a_number_is_prime sums_a_list finds_the_largest_element
    counts_the_vowels_in_a_word removes_duplicates_from_a_list computes_a_factorial merges_two_sorted_lists
    converts_Celsius_to_Fahrenheit checks_for_a_palindrome does_a_binary_search counts_the_words_in_a_file""")
