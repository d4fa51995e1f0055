//! Engines and their knobs, read from the names of their solutions.
//!
//! A name is its engine and then its knobs, so a family that gains a knob has it here too. A knob is
//! written `128x64` (the `tile`), `id=value`, `id value` or, for a switch, `id`.

use std::collections::BTreeMap;
use std::fmt;

use super::engine_of;
use crate::{Error, Result};

/// Makes an engine time its own solutions. Only the autotuner sets it.
pub const BENCHMARKING: &str = "global.benchmarking";
/// The most bytes of scratch memory that an engine's solution may take.
pub const WORKSPACE_LIMIT: &str = "global.workspace_size_limit";

#[derive(Clone, Debug, PartialEq, PartialOrd)]
pub enum KnobValue {
    Int(i64),
    Float(f64),
    Text(String),
}

pub type KnobSettings = BTreeMap<String, KnobValue>;

impl From<i64> for KnobValue {
    fn from(value: i64) -> Self {
        Self::Int(value)
    }
}

impl From<f64> for KnobValue {
    fn from(value: f64) -> Self {
        Self::Float(value)
    }
}

/// Reads a number as one.
impl From<&str> for KnobValue {
    fn from(text: &str) -> Self {
        let number = text.parse().map(Self::Int).or_else(|_| text.parse().map(Self::Float));
        number.unwrap_or_else(|_| Self::Text(text.into()))
    }
}

impl fmt::Display for KnobValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int(value) => value.fmt(f),
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Text(value) => value.fmt(f),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Constraint {
    OneOf(Vec<KnobValue>),
    /// Integers, both ends included.
    Range(i64, i64),
}

impl Constraint {
    pub fn allows(&self, value: &KnobValue) -> bool {
        match (self, value) {
            (Self::OneOf(values), _) => values.contains(value),
            (Self::Range(least, most), KnobValue::Int(value)) => (least..=most).contains(&value),
            (Self::Range(..), _) => false,
        }
    }
}

impl fmt::Display for Constraint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OneOf(values) => {
                f.write_str(&Vec::from_iter(values.iter().map(KnobValue::to_string)).join(", "))
            }
            Self::Range(least, most) => write!(f, "{least} to {most}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Knob {
    pub id: String,
    /// Its value in the cost model's first choice.
    pub default: KnobValue,
    pub constraint: Constraint,
}

/// A kernel family, with the knobs that it has for one problem or program.
#[derive(Clone, Debug)]
pub struct Engine {
    pub name: String,
    pub knobs: Vec<Knob>,
    /// Each legal solution's name, and its value for every knob but the global ones.
    pub solutions: Vec<(String, KnobSettings)>,
}

/// A candidate of the autotuner. The engine chooses the knobs that are left out.
#[derive(Clone, Debug, PartialEq)]
pub struct Variant {
    pub engine: String,
    pub knobs: KnobSettings,
}

impl Variant {
    pub fn new(engine: &str, knobs: &[(&str, KnobValue)]) -> Self {
        let knobs = knobs.iter().map(|(id, value)| (id.to_string(), value.clone()));
        Self { engine: engine.into(), knobs: knobs.collect() }
    }
}

/// A knob as a name shows it.
pub(super) struct Named<'a> {
    pub id: &'a str,
    pub value: KnobValue,
    /// Its value in a name that leaves it out: a switch is off, and a count is 1.
    absent: KnobValue,
}

pub(super) fn knobs_of(solution: &str) -> Vec<Named<'_>> {
    let is_value = |word: &&str| word.starts_with(|first: char| first.is_ascii_digit());
    let (mut words, mut knobs) = (solution.split(' ').skip(1).peekable(), Vec::new());
    while let Some(word) = words.next() {
        let (id, value) = match word.split_once('=') {
            Some((id, value)) => (id, Some(value)),
            None if is_value(&word) => ("tile", Some(word)),
            None => (word, words.next_if(is_value)),
        };
        let (value, absent) = match value.map(KnobValue::from) {
            None => (KnobValue::Int(1), KnobValue::Int(0)),
            Some(text @ KnobValue::Text(_)) => (text, KnobValue::Text("none".into())),
            Some(number) => (number, KnobValue::Int(1)),
        };
        knobs.push(Named { id, value, absent });
    }
    knobs
}

impl Engine {
    /// The engines of these solutions, in the order in which they first appear.
    pub fn all<'a>(solutions: impl IntoIterator<Item = &'a str>) -> Vec<Self> {
        let mut groups: Vec<Vec<&str>> = Vec::new();
        for solution in solutions {
            match groups.iter_mut().find(|group| engine_of(group[0]) == engine_of(solution)) {
                Some(group) if group.contains(&solution) => {}
                Some(group) => group.push(solution),
                None => groups.push(vec![solution]),
            }
        }
        groups.iter().map(|group| Self::of(group)).collect()
    }

    fn of(names: &[&str]) -> Self {
        let named = names.iter().flat_map(|name| knobs_of(name));
        let absent: KnobSettings = named.map(|knob| (knob.id.into(), knob.absent)).collect();
        let solution = |name: &&str| {
            let mut settings = absent.clone();
            settings.extend(knobs_of(name).into_iter().map(|knob| (knob.id.into(), knob.value)));
            (name.to_string(), settings)
        };
        let solutions: Vec<_> = names.iter().map(solution).collect();
        let knob = |id: &String| {
            let mut values: Vec<_> = solutions.iter().map(|(_, knobs)| knobs[id].clone()).collect();
            let default = values[0].clone();
            values.sort_by(|a, b| a.partial_cmp(b).unwrap_or(std::cmp::Ordering::Equal));
            values.dedup();
            Knob { id: id.clone(), default, constraint: Constraint::OneOf(values) }
        };
        let global = |id: &str, default, most| Knob {
            id: id.into(),
            default: KnobValue::Int(default),
            constraint: Constraint::Range(0, most),
        };
        let mut knobs: Vec<_> = absent.keys().map(knob).collect();
        knobs.extend((solutions.len() > 1).then(|| global(BENCHMARKING, 0, 1)));
        knobs.push(global(WORKSPACE_LIMIT, i64::MAX, i64::MAX));
        Self { name: engine_of(names[0]).into(), knobs, solutions }
    }

    pub fn knob(&self, id: &str) -> Option<&Knob> {
        self.knobs.iter().find(|knob| knob.id == id)
    }

    /// Whether exhaustive mode primes it: whether it lists [`BENCHMARKING`].
    pub fn supports_exhaustive(&self) -> bool {
        self.knob(BENCHMARKING).is_some()
    }

    /// Refuses a knob that it lacks, or a value that the knob cannot take.
    pub fn check(&self, id: &str, value: &KnobValue) -> Result<()> {
        let name = &self.name;
        let knob = self.knob(id).ok_or_else(|| {
            let ids: Vec<_> = self.knobs.iter().map(|knob| knob.id.as_str()).collect();
            Error::invalid_input(format!("the engine `{name}` has no knob `{id}` here"))
                .help(format!("its knobs are {}", ids.join(", ")))
        })?;
        if !knob.constraint.allows(value) {
            let message = format!("the knob `{id}` of the engine `{name}` cannot be {value} here");
            return Err(Error::invalid_input(message).help(format!("it takes {}", knob.constraint)));
        }
        Ok(())
    }

    /// The names of its solutions that have these settings. A switch that it lacks here is off.
    pub(super) fn matching<'a>(
        &'a self,
        wanted: &'a KnobSettings,
    ) -> impl Iterator<Item = &'a str> {
        let agrees = |id: &String, value: &KnobValue, knobs: &KnobSettings| match knobs.get(id) {
            Some(own) => own == value,
            None => id == WORKSPACE_LIMIT || matches!(value, KnobValue::Int(0)),
        };
        let solutions = self.solutions.iter();
        let solutions = solutions
            .filter(move |(_, knobs)| wanted.iter().all(|(id, value)| agrees(id, value, knobs)));
        solutions.map(|(name, _)| name.as_str())
    }
}
