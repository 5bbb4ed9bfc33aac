//! Defines the kinds of value that several keys share. Each pairs a reader from `values.rs` with its schema.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use serde_json::Value;

use super::key::Kind;
use super::{shape, values};

/// The kind of a section whose keys are `$group`'s. `$read` gets those keys.
macro_rules! section {
    ($group:ident, $read:expr) => {
        $crate::config::key::Kind::new($crate::config::shape::section($group::declarations()), |field| {
            $read(&$group(field.section(&$group::names())?))
        })
    };
}

pub(super) use section;

impl<T> Kind<T> {
    /// Marks keys of a section as required, in the schema only. The reader has its own message for each missing key.
    pub fn requiring(self, keys: &[&str]) -> Self {
        Self { shape: shape::requiring(keys, self.shape), ..self }
    }
}

fn scalar<T, E: Display>(shape: Value, read: impl Fn(&str) -> Result<T, E> + 'static) -> Kind<T> {
    Kind::new(shape, move |field| field.parse(&read))
}

/// Text that the schema does not restrict, and that only `read` validates.
pub(super) fn text<T, E: Display>(read: impl Fn(&str) -> Result<T, E> + 'static) -> Kind<T> {
    scalar(shape::named("text"), read)
}

pub(super) fn boolean() -> Kind<bool> {
    scalar(shape::boolean(), values::boolean)
}

pub(super) fn choice<T: Copy + 'static>(choices: &'static [(&str, T)]) -> Kind<T> {
    let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
    scalar(shape::choice(&words), values::one_of(choices))
}

pub(super) fn count(range: RangeInclusive<usize>) -> Kind<usize> {
    scalar(shape::count(*range.start(), *range.end()), values::count(range))
}

/// A count, or `None` if the value is `word`.
pub(super) fn count_or(word: &'static str, range: RangeInclusive<usize>) -> Kind<Option<usize>> {
    scalar(shape::word_or(word, count(range.clone()).shape), values::word_or(word, values::count(range)))
}

pub(super) fn size(range: RangeInclusive<u64>) -> Kind<u64> {
    scalar(shape::named("size"), values::size(range))
}

/// A size, or `None` if the value is `word`.
pub(super) fn size_or(word: &'static str, range: RangeInclusive<u64>) -> Kind<Option<u64>> {
    scalar(shape::word_or(word, shape::named("size")), values::word_or(word, values::size(range)))
}

pub(super) fn duration() -> Kind<Duration> {
    scalar(shape::named("duration"), values::duration)
}

pub(super) fn duration_in(range: RangeInclusive<Duration>) -> Kind<Duration> {
    scalar(shape::named("duration"), values::duration_in(range))
}

pub(super) fn positive_duration() -> Kind<Duration> {
    scalar(shape::named("duration"), values::positive_duration)
}

/// A positive duration, or `None` if the value is `word`.
pub(super) fn positive_duration_or(word: &'static str) -> Kind<Option<Duration>> {
    scalar(shape::word_or(word, shape::named("duration")), values::word_or(word, values::positive_duration))
}

pub(super) fn path() -> Kind<PathBuf> {
    Kind::new(shape::named("text"), |field| field.parse(|text| field.resolve(values::path(text)?)))
}

/// A list. A single value counts as a list with one item.
pub(super) fn list<T: 'static>(item: Kind<T>) -> Kind<Vec<T>> {
    Kind::new(shape::one_or_list(item.shape.clone()), move |field| field.items().iter().map(&item.read).collect())
}
