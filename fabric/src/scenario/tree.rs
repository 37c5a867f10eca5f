//! A TOML document in which every value knows where it was written, and a reader that refuses the
//! keys that nobody asks for.

use std::fmt::{self, Display};
use std::str::FromStr;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

/// What is wrong with a scenario, and where.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{place}: {problem}")]
pub struct ScenarioError {
    place: Place,
    problem: String,
}

impl ScenarioError {
    /// Adds what was being read, where the place alone does not tell.
    pub(super) fn within(self, context: impl Display) -> Self {
        Self { problem: format!("{} ({context})", self.problem), ..self }
    }
}

/// A file's name and line, or a flag.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Place(pub String, pub Option<usize>);

impl Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self(source, Some(line)) => write!(f, "{source}, line {line}"),
            Self(source, None) => f.write_str(source),
        }
    }
}

impl Place {
    pub fn error(&self, problem: impl Display) -> ScenarioError {
        ScenarioError { place: self.clone(), problem: problem.to_string() }
    }
}

/// What reading gives.
pub type Result<T> = std::result::Result<T, ScenarioError>;

#[derive(Clone, Debug)]
enum Value {
    /// Any single value, as it would be typed on a command line.
    Text(String),
    List(Vec<Node>),
    Table(Vec<(String, Node)>),
}

/// A value, a list or a table.
#[derive(Clone, Debug)]
pub struct Node {
    pub(super) place: Place,
    value: Value,
}

struct Source<'a> {
    name: &'a str,
    /// Where each line starts, if it has lines.
    lines: Vec<usize>,
}

impl Source<'_> {
    fn place(&self, offset: usize) -> Place {
        Place(
            self.name.into(),
            (!self.lines.is_empty()).then(|| self.lines.partition_point(|start| *start <= offset)),
        )
    }

    fn table(&self, table: &DeTable<'_>) -> Result<Value> {
        let mut entries = Vec::new();
        for (key, value) in table {
            let (name, place) =
                (key.get_ref().to_lowercase().replace('-', "_"), self.place(key.span().start));
            if entries.iter().any(|(other, _)| *other == name) {
                return Err(
                    place.error(format!("{} is given twice: remove one", name.escape_debug()))
                );
            }
            entries.push((name, Node { place, ..self.node(value)? }));
        }
        Ok(Value::Table(entries))
    }

    fn node(&self, spanned: &Spanned<DeValue<'_>>) -> Result<Node> {
        let value = match spanned.get_ref() {
            DeValue::String(text) => Value::Text(text.trim().into()),
            DeValue::Integer(number) => Value::Text(
                i128::from_str_radix(number.as_str(), number.radix())
                    .map_or_else(|_| number.as_str().into(), |number| number.to_string()),
            ),
            DeValue::Float(number) => Value::Text(number.as_str().into()),
            DeValue::Boolean(truth) => Value::Text(truth.to_string()),
            DeValue::Datetime(time) => Value::Text(time.to_string()),
            DeValue::Array(items) => {
                Value::List(items.iter().map(|item| self.node(item)).collect::<Result<_>>()?)
            }
            DeValue::Table(table) => self.table(table)?,
        };
        Ok(Node { place: self.place(spanned.span().start), value })
    }

    fn parse(&self, text: &str) -> Result<Node> {
        let table = DeTable::parse(text).map_err(|error| {
            let at = error.span().map_or(0, |span| span.start);
            let start =
                text.get(..at).and_then(|before| before.rfind('\n')).map_or(0, |end| end + 1);
            let line = text[start..].lines().next().unwrap_or_default().trim();
            let bare = line.split_once('=').is_some_and(|(_, value)| !value.contains(['"', '\'']));
            let hint = if bare {
                ". A word or a value with a unit needs straight quotes, as in rate = \"100G\""
            } else {
                ""
            };
            self.place(at).error(format!(
                "this is not TOML ({}): {:.80}{hint}",
                error.message(),
                line.escape_debug().to_string().replace("\\\"", "\"")
            ))
        })?;
        Ok(Node { place: Place(self.name.into(), None), value: self.table(table.get_ref())? })
    }
}

/// TOML wants `true`, `false` and `0x` in lower case, and people do not.
fn lower_literals(text: &str) -> String {
    let (mut lowered, mut closer, mut escaped) = (String::new(), None, false);
    for word in text.split_inclusive(|c: char| !c.is_ascii_alphanumeric()) {
        let bare = word.trim_end_matches(|c: char| !c.is_ascii_alphanumeric());
        let is_literal = bare.starts_with("0X")
            || ["true", "false"].iter().any(|it| it.eq_ignore_ascii_case(bare));
        lowered +=
            &if is_literal && closer.is_none() { word.to_ascii_lowercase() } else { word.into() };
        let last = word.chars().next_back().filter(|_| !(escaped && bare.is_empty()));
        escaped = closer == Some('"') && last == Some('\\');
        closer = match (closer, last) {
            (None, Some('"' | '\'')) => last,
            (None, Some('#')) => Some('\n'),
            _ => closer.filter(|_| closer != last),
        };
    }
    lowered
}

impl Node {
    /// Reads the text of the file of this name.
    pub fn from_file(name: &str, text: &str) -> Result<Self> {
        let text =
            text.strip_prefix('\u{feff}').unwrap_or(text).replace("\r\n", "\n").replace('\r', "\n");
        let lines =
            [0].into_iter().chain(text.match_indices('\n').map(|(end, _)| end + 1)).collect();
        Source { name, lines }.parse(&lower_literals(&text))
    }

    /// Reads `switch.ecn.kmin=100KB`. The value needs no quotes.
    pub fn from_setting(setting: &str) -> Result<Self> {
        Self::from_setting_in(&format!("--set {}", setting.escape_debug()), setting)
    }

    /// The same for a setting that errors are to call by `name`.
    pub fn from_setting_in(name: &str, setting: &str) -> Result<Self> {
        let source = Source { name, lines: Vec::new() };
        let (key, value) = setting.split_once('=').ok_or_else(|| {
            source.place(0).error("write it as KEY=VALUE, as in switch.ecn.pmax=5%")
        })?;
        source.parse(setting).or_else(|_| source.parse(&format!("{key}={value:?}")))
    }

    /// Puts `other`'s values in place of its own. Tables are merged, and a table that meets a list
    /// of tables goes into each of them.
    pub fn overlay(&mut self, other: Self) {
        match (&mut self.value, other.value) {
            (Value::Table(own), Value::Table(entries)) => {
                for (key, node) in entries {
                    match own.iter_mut().find(|(other, _)| *other == key) {
                        Some((_, own)) => own.overlay(node),
                        None => own.push((key, node)),
                    }
                }
            }
            (Value::List(items), value @ Value::Table(_)) => {
                items.iter_mut().for_each(|item| {
                    item.overlay(Self { place: other.place.clone(), value: value.clone() })
                });
            }
            (_, value) => *self = Self { place: other.place, value },
        }
    }

    /// Removes a key of a table.
    pub fn remove(&mut self, key: &str) -> Option<Self> {
        let Value::Table(entries) = &mut self.value else { return None };
        Some(entries.remove(entries.iter().position(|(other, _)| other == key)?).1)
    }

    /// The tables of a list, or a lone table.
    pub fn items(self) -> Vec<Self> {
        match self.value {
            Value::List(items) => items,
            _ => vec![self],
        }
    }

    /// Starts to read it as the table of this name.
    pub fn into_table(self, name: &str) -> Result<Table> {
        match self.value {
            Value::Table(entries) => {
                Ok(Table { name: name.into(), place: self.place, entries, asked: Vec::new() })
            }
            _ => Err(self.place.error(format!("{name} must be a table, with keys of its own"))),
        }
    }

    /// Everything in it that is not a table, each with its dotted key.
    pub(super) fn leaves(self) -> Vec<(String, Self)> {
        let Value::Table(entries) = self.value else { return vec![(String::new(), self)] };
        let within = |(key, node): (String, Self)| {
            node.leaves().into_iter().map(move |(rest, leaf)| {
                (if rest.is_empty() { key.clone() } else { format!("{key}.{rest}") }, leaf)
            })
        };
        entries.into_iter().flat_map(within).collect()
    }

    /// The tables in which it has this dotted key.
    pub(super) fn under(self, key: &str) -> Self {
        key.rsplit('.').fold(self, |node, key| Self {
            place: node.place.clone(),
            value: Value::Table(vec![(key.into(), node)]),
        })
    }

    /// The items of a list, or those that commas part in a single value.
    pub(super) fn choices(self) -> Vec<Self> {
        let Value::Text(text) = &self.value else { return self.items() };
        text.split(',')
            .map(|item| Self { place: self.place.clone(), value: Value::Text(item.trim().into()) })
            .collect()
    }

    /// A single value, or a list of them with commas between.
    pub(super) fn text(&self) -> Option<String> {
        match &self.value {
            Value::Text(text) => Some(text.clone()),
            Value::List(items) => {
                Some(items.iter().map(Self::text).collect::<Option<Vec<_>>>()?.join(","))
            }
            Value::Table(_) => None,
        }
    }
}

/// A table that is being read.
#[derive(Debug)]
pub struct Table {
    /// Its dotted name.
    name: String,
    pub(crate) place: Place,
    entries: Vec<(String, Node)>,
    asked: Vec<&'static str>,
}

impl Table {
    fn path(&self, key: &str) -> String {
        format!(
            "{}{}{}",
            self.name,
            if self.name.is_empty() { "" } else { "." },
            key.escape_debug()
        )
    }

    /// A key's value of any kind, if it is given.
    pub fn node(&mut self, key: &'static str) -> Option<Node> {
        self.asked.push(key);
        self.entries.iter().find(|(other, _)| other == key).map(|(_, node)| node.clone())
    }

    /// The keys that are given.
    pub(super) fn keys(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().map(|(key, _)| key.as_str())
    }

    /// Turns it back into a value, which can be merged with another and read again.
    pub(super) fn into_node(self) -> Node {
        Node { place: self.place, value: Value::Table(self.entries) }
    }

    /// Where the first of these keys that it has was written, or else where it starts.
    pub(crate) fn place_of(&self, keys: &[&str]) -> Place {
        let entry = keys.iter().find_map(|key| self.entries.iter().find(|(other, _)| other == key));
        entry.map_or(&self.place, |(_, node)| &node.place).clone()
    }

    /// Fails, at the first of `keys` that is given, unless `holds`.
    pub fn require(&self, holds: bool, keys: &[&str], problem: impl Display) -> Result<()> {
        if holds { Ok(()) } else { Err(self.place_of(keys).error(problem)) }
    }

    /// A key's value, if it is given.
    pub fn read<T, E: Display>(
        &mut self,
        key: &'static str,
        parse: impl FnOnce(&str) -> std::result::Result<T, E>,
    ) -> Result<Option<T>> {
        let Some(node) = self.node(key) else { return Ok(None) };
        let text = node.text().ok_or_else(|| {
            node.place.error(format!("{} takes a value, not a table", self.path(key)))
        })?;
        parse(&text)
            .map(Some)
            .map_err(|problem| node.place.error(format!("{}: {problem}", self.path(key))))
    }

    /// Sets `target` if the key is given.
    pub fn set<T, E: Display>(
        &mut self,
        key: &'static str,
        target: &mut T,
        parse: impl FnOnce(&str) -> std::result::Result<T, E>,
    ) -> Result<()> {
        self.read(key, parse).map(|value| value.into_iter().for_each(|value| *target = value))
    }

    /// The same for a type that can read itself.
    pub fn get<T: FromStr<Err: Display>>(&mut self, key: &'static str) -> Result<Option<T>> {
        self.read(key, str::parse)
    }

    /// A table in it, if that is given.
    pub fn table(&mut self, key: &'static str) -> Result<Option<Self>> {
        self.node(key).map(|node| node.into_table(&self.path(key))).transpose()
    }

    /// The same, or else an empty one.
    pub fn table_or_empty(&mut self, key: &'static str) -> Result<Self> {
        let empty = Self {
            name: self.path(key),
            place: self.place.clone(),
            entries: Vec::new(),
            asked: Vec::new(),
        };
        Ok(self.table(key)?.unwrap_or(empty))
    }

    /// A feature that is on if its table is there, unless that says `enabled = false`. `true` or
    /// `false` may stand for the table.
    pub fn feature<T>(
        &mut self,
        key: &'static str,
        read: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Option<T>> {
        let (mut table, on) = match self.node(key).map(|node| node.value) {
            None => return Ok(None),
            Some(Value::Text(_)) => (
                Self {
                    name: self.path(key),
                    place: self.place_of(&[key]),
                    entries: Vec::new(),
                    asked: Vec::new(),
                },
                self.read(key, truth)?,
            ),
            Some(_) => {
                let mut table = self.table_or_empty(key)?;
                let on = table.read("enabled", truth)?;
                (table, on)
            }
        };
        let value = read(&mut table)?;
        table.finish().map(|()| (on != Some(false)).then_some(value))
    }

    /// Each table of a list such as `[[flow]]`.
    pub fn tables(&mut self, key: &'static str) -> Result<Vec<Self>> {
        self.node(key)
            .map_or(Vec::new(), Node::items)
            .into_iter()
            .map(|node| node.into_table(key))
            .collect()
    }

    /// Every key with its value, for a table whose keys another reader knows.
    pub fn each<E: Display>(
        self,
        mut visit: impl FnMut(&str, &str) -> std::result::Result<(), E>,
    ) -> Result<()> {
        self.entries.iter().try_for_each(|(key, node)| {
            visit(key, &node.text().unwrap_or_default())
                .map_err(|problem| node.place.error(problem))
        })
    }

    /// Fails if it has a key that was never asked for.
    pub fn finish(&self) -> Result<()> {
        let Some((key, node)) = self.entries.iter().find(|(key, _)| !self.asked.contains(&&**key))
        else {
            return Ok(());
        };
        let mut known = self.asked.clone();
        known.sort_unstable();
        known.dedup();
        Err(node.place.error(format!(
            "{} is not a known key: here there are {}",
            self.path(key),
            known.join(", ")
        )))
    }
}

/// Reads `true`, `off` and the like.
pub fn truth(text: &str) -> std::result::Result<bool, &'static str> {
    word([
        ("true", true),
        ("on", true),
        ("yes", true),
        ("false", false),
        ("off", false),
        ("no", false),
    ])(text)
    .map_err(|_| "use true or false")
}

/// Reads one of some words, in either case.
pub fn word<T, const N: usize>(
    choices: [(&'static str, T); N],
) -> impl FnOnce(&str) -> std::result::Result<T, String> {
    |text| {
        let names = choices.each_ref().map(|(name, _)| *name).join(" or ");
        let choice = choices.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
        choice.map(|(_, value)| value).ok_or(format!("use {names}"))
    }
}

/// Reads a whole number in a range.
pub fn number<T: FromStr + PartialOrd + Display>(
    min: T,
    max: T,
) -> impl FnOnce(&str) -> std::result::Result<T, String> {
    move |text| {
        text.parse()
            .ok()
            .filter(|value| (&min..=&max).contains(&value))
            .ok_or(format!("use a number from {min} up to the limit of {max}"))
    }
}
