//! Makes templates that combine the whole language with values and counts near every limit.
//!
//! The fuzz target shares this file, so the choices come from a function and not from a random generator.

use serde_json::{Value as Json, json};

const FILTERS: &str = "abs attr batch bool capitalize chain count default dictsort escape first float format groupby \
    indent int items join last length lines list lower map max min pprint reject rejectattr replace reverse round safe \
    select selectattr slice sort split string sum title tojson trim unique upper zip b64decode b64encode basename center \
    combine comment dict2items difference extract filesizeformat flatten forceescape from_json from_yaml hash \
    human_readable human_to_bytes items2dict normpath path_join product quote random regex_escape regex_findall \
    regex_replace regex_search relpath shuffle splitext strftime striptags subelements ternary to_json to_nice_yaml \
    truncate union urlencode urlize urlsplit wordwrap xmlattr zip_longest";
const TESTS: &str = "defined divisibleby endingwith eq filter gt in iterable lower mapping ne odd sameas sequence \
    startingwith upper all contains match search subset truthy version";
const METHODS: &str = "center count expandtabs find format get index items join partition replace rsplit split \
    splitlines startswith strip title values zfill";
const OPERATORS: &str = "+ - * / // % ** ~ == != < >= in and or";
const KEYWORDS: &str = "attribute default start indent width count reverse by precision case_sensitive seed";
const NUMBERS: &str = "0 1 2 -1 3 16 17 149 151 1024 10000 100000 900000 4200000 99999999 9223372036854775807 \
    -9223372036854775808 170141183460469231731687303715884105727 0.5 1e308 99999999.0 true none";
const TEXTS: [&str; 10] =
    ["''", "'a'", "','", "'name'", "'a.b,0'", "'%s'", "'%(a)s'", "'%99999999d'", "'%.99999f'", "'Σß\\n'"];
const VARIABLES: [&str; 14] = [
    "a",
    "b",
    "n",
    "n.a",
    "loop",
    "f",
    "dict",
    "inputs.text",
    "inputs.names",
    "inputs.hosts",
    "inputs.map",
    "inputs.deep",
    "inputs.none",
    "inputs",
];

/// The `inputs` that the templates read.
pub fn inputs() -> Json {
    json!({
        "text": "word and\n".repeat(10_000),
        "names": Json::from_iter((0..2_000).map(|number| format!("name-{number}"))),
        "hosts": Json::from_iter((0..500).map(|number| json!({"name": format!("h{number}"), "a": {"b": number % 7}}))),
        "map": Json::from_iter((0..1_000).map(|number| (format!("k{number}"), number))),
        "deep": (0..120).fold(json!([1, 2, 3]), |inner, _| json!([inner])),
    })
}

/// `choose` gives a number below its argument.
pub fn template(choose: &mut dyn FnMut(usize) -> usize) -> String {
    let mut generator = Generator { choose, typed: false };
    generator.typed = (generator.choose)(3) > 0;
    let (a, b) = (generator.list(1), generator.text(1));
    let start = "{% set n = namespace(a=[]) %}{% macro f(a=1) %}{{ a }}{% endmacro %}";
    format!("{start}{{% set a = {a} %}}{{% set b = {b} %}}{}{}", generator.statement(3), generator.statement(2))
}

struct Generator<'a> {
    choose: &'a mut dyn FnMut(usize) -> usize,
    /// Most templates with random operands fail early. In a typed one `a` and `n.a` stay lists, and `b` text.
    typed: bool,
}

impl Generator<'_> {
    fn statement(&mut self, depth: usize) -> String {
        let value = if self.typed { self.list(2) } else { self.expression(2) };
        let body = if depth == 0 { String::new() } else { self.statement(depth - 1) };
        match (self.choose)(14) {
            1 if self.typed => format!("{{% set b = {} %}}{{{{ b }}}}{body}", self.text(3)),
            2 | 3 if self.typed => format!("{{% set {} = {value} %}}{body}", self.word("a n.a")),
            0 | 1 => format!("{{{{ {value} }}}}{body}"),
            2 | 3 => format!("{{% set {} = {value} %}}{body}", self.one_of(&["a", "b", "n.a", "n.b", "a, b"])),
            4 | 5 => format!("{{% for i in range({}) %}}{body}{{% endfor %}}", self.word("2 40 200 30000")),
            6 => format!("{{% for a in ({value}) recursive %}}{body}{{% else %}}b{{% endfor %}}"),
            7 => format!("{{% if {value} %}}{body}{{% endif %}}"),
            8 => format!("{{% with b = {value} %}}{body}{{% endwith %}}"),
            9 => format!("{{% macro f(a={value}) %}}{body}{{% endmacro %}}{{{{ f() }}}}"),
            10 => format!("{{% set a %}}{body}{{% endset %}}"),
            11 => format!("{{% autoescape {} %}}{body}{{% endautoescape %}}", self.word("true 'json'")),
            12 => format!("{{% for i in [1, 2] %}}{body}{{% {} %}}{{% endfor %}}", self.word("break continue")),
            _ => format!("{{% set a = {value} %}}").repeat(self.count()) + &body,
        }
    }

    fn list(&mut self, depth: usize) -> String {
        if depth == 0 {
            return self.word("[1,2] ['b','A'] range(40) n.a n.a inputs.names inputs.hosts inputs.deep");
        }
        let links = "[1:] [::-1] +n.a *2 *1000 |list |sort |unique |reverse |batch(3) |slice(7) |zip(n.a) |chain(n.a) \
            |select |reject('odd') |map('string') |map('pprint') |select('eq',n.a) |groupby('name',default=1)";
        match (self.choose)(8) {
            0 => format!("({} | {})", self.text(depth - 1), self.word("list lines split")),
            1 => format!("[{0}, {0}]", self.list(depth - 1)),
            2 => format!(
                "({}{})",
                self.list(depth - 1),
                self.word("+n.a |list |zip(n.a) |batch(2)").repeat(self.count())
            ),
            _ => format!("({}{})", self.list(depth - 1), self.word(links)),
        }
    }

    fn text(&mut self, depth: usize) -> String {
        if depth == 0 {
            return if (self.choose)(4) == 0 { "inputs.text".into() } else { self.one_of(&TEXTS) };
        }
        let links = "[1:] [::-1] *3 *1000 ~n.a |upper |title |trim('aw') |escape |indent(40) |tojson |replace('a','aaa') \
            |quote |b64encode |comment |to_yaml |wordwrap(3) |regex_replace('a|','aaa') |center(9999)";
        match (self.choose)(6) {
            0 => format!("({} | {})", self.list(depth - 1), self.word("join join(inputs.text) string tojson pprint")),
            1 => format!("({}{})", self.text(depth - 1), self.word("|tojson |escape ~'a' *2").repeat(self.count())),
            _ => format!("({}{})", self.text(depth - 1), self.word(links)),
        }
    }

    fn expression(&mut self, depth: usize) -> String {
        if depth == 0 {
            return self.atom();
        }
        let inner = self.expression(depth - 1);
        match (self.choose)(12) {
            0 => inner,
            1 => format!("[{inner}, {}]", self.atom()),
            2 => format!("{{{inner}: {}}}", self.atom()),
            3 => format!("({inner},)"),
            4 => format!("{}({inner})", self.word("f range dict namespace loop loop.changed loop.cycle")),
            5 => format!("({inner}{})", self.link().repeat(self.count())),
            _ => format!("({inner}{})", self.link()),
        }
    }

    /// What can follow an expression, any number of times.
    fn link(&mut self) -> String {
        match (self.choose)(11) {
            10 => format!(".{}({})", self.word(METHODS), self.arguments()),
            0 | 1 => format!(" {} {}", self.word(OPERATORS), self.atom()),
            2 => format!("[{}]", self.atom()),
            3 => format!("[{}:{}:{}]", self.word(NUMBERS), self.word(NUMBERS), self.word(NUMBERS)),
            4 => format!(" is {}({})", self.word(TESTS), self.arguments()),
            5 => format!(" | map('{}', {})", self.word(FILTERS), self.arguments()),
            6 => format!(" | select('{}', {})", self.word(TESTS), self.arguments()),
            _ => format!(" | {}({})", self.word(FILTERS), self.arguments()),
        }
    }

    fn arguments(&mut self) -> String {
        match (self.choose)(9) {
            0..=2 => String::new(),
            3 | 4 => self.atom(),
            5 => format!("{}, {}", self.atom(), self.atom()),
            6 => format!("{}={}", self.word(KEYWORDS), self.atom()),
            7 => format!("{}{}", self.word("* **"), self.atom()),
            _ => format!("{}, ", self.one_of(&VARIABLES)).repeat(self.count().min(500)),
        }
    }

    fn atom(&mut self) -> String {
        match (self.choose)(8) {
            0 => self.word(NUMBERS),
            1 => self.one_of(&TEXTS),
            2 => format!("({} * {})", self.one_of(&TEXTS), self.word(NUMBERS)),
            3 => format!("({} * {})", self.word("[] [1] (1,) [[1]] [inputs.text] [inputs.map]"), self.word(NUMBERS)),
            _ => self.one_of(&VARIABLES),
        }
    }

    fn count(&mut self) -> usize {
        [2, 3, 3, 10, 40, 160][(self.choose)(6)]
    }

    fn word(&mut self, words: &str) -> String {
        self.one_of(&Vec::from_iter(words.split(' ')))
    }

    fn one_of(&mut self, options: &[&str]) -> String {
        options[(self.choose)(options.len())].to_owned()
    }
}
