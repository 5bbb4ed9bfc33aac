//! Declares config keys. One declaration provides the reader, the JSON Schema and the "did you mean" list.
//!
//! To add a key, add a line to a `keys!` block in `instance.rs` or `upstream.rs`, and call the method that the line
//! makes. A key that nothing reads is dead code, and fails the linter.

use serde_json::Value;

use super::field::{Field, Section};
use super::{ConfigError, Place, Placed};

/// A kind of value: how to read one, and how the schema describes it.
pub(super) struct Kind<T> {
    pub shape: Value,
    pub read: Box<Reader<T>>,
}

pub(super) type Reader<T> = dyn Fn(&Field) -> Result<T, ConfigError>;

impl<T> Kind<T> {
    pub fn new(shape: Value, read: impl Fn(&Field) -> Result<T, ConfigError> + 'static) -> Self {
        Self { shape, read: Box::new(read) }
    }
}

/// One key of one section of a file.
pub(super) struct Key<'a, T> {
    /// `None` if the file does not have the key.
    pub field: Option<&'a Field<'a>>,
    section: &'a Section<'a>,
    name: &'static str,
    default: &'static str,
    kind: Kind<T>,
}

impl<'a, T> Key<'a, T> {
    pub fn new(section: &'a Section<'a>, name: &'static str, default: &'static str, kind: Kind<T>) -> Self {
        Self { field: section.get(name), section, name, default, kind }
    }

    /// Reads the value, or else the default. With no default, an absent key reads as an empty section.
    pub fn read(&self) -> Result<T, ConfigError> {
        match self.field {
            Some(field) => (self.kind.read)(field),
            None => self.section.read_default(self.name, self.default, &self.kind.read),
        }
    }

    pub fn optional(&self) -> Result<Option<T>, ConfigError> {
        self.field.map(&self.kind.read).transpose()
    }

    pub fn placed(&self) -> Result<Placed<T>, ConfigError> {
        Ok(Placed { value: self.read()?, place: self.place() })
    }

    /// Where the key is, or else where it would go.
    pub fn place(&self) -> Place {
        self.section.place_of(self.name)
    }
}

/// What the schema says of a key.
pub(super) struct Declaration {
    pub name: &'static str,
    pub shape: Value,
    /// Empty if there is none.
    pub default: &'static str,
    pub meaning: &'static str,
}

/// Each line is `/// Meaning.` and `name: Type = "default" => kind,`. The default is optional, and is written as in a
/// file. The macro makes a struct with one method for each key, which returns a [`Key`].
macro_rules! keys {
    ($group:ident { $(#[doc = $meaning:literal] $key:ident: $type:ty $(= $default:literal)? => $kind:expr,)* }) => {
        pub(super) struct $group<'a>(pub $crate::config::field::Section<'a>);

        impl $group<'_> {
            /// Returns the names in declaration order, which error messages also use.
            pub fn names() -> Vec<&'static str> {
                vec![$($crate::config::key::name_of(stringify!($key))),*]
            }

            pub fn declarations() -> Vec<$crate::config::key::Declaration> {
                vec![$($crate::config::key::Declaration {
                    name: $crate::config::key::name_of(stringify!($key)),
                    shape: $kind.shape,
                    default: concat!($($default)?),
                    meaning: $meaning.trim(),
                }),*]
            }

            $(fn $key(&self) -> $crate::config::key::Key<'_, $type> {
                let name = $crate::config::key::name_of(stringify!($key));
                $crate::config::key::Key::new(&self.0, name, concat!($($default)?), $kind)
            })*
        }
    };
}

pub(super) use keys;

/// Rust spells the key `match` as `r#match`.
pub(super) fn name_of(identifier: &'static str) -> &'static str {
    identifier.trim_start_matches("r#")
}
