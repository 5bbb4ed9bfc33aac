//! Builds pieces of JSON Schema. The schema is looser than the reader, which makes the final decision.

use serde_json::{Map, Value, json};

use super::key::Declaration;

/// What [`named`] refers to.
pub(super) fn definitions() -> Value {
    json!({
        "variable": {"type": "string", "pattern": r"\$\{"},
        "text": {"type": ["string", "number", "boolean"]},
        // YAML reads a bare {port} as a map.
        "word": {"type": ["string", "number", "boolean", "null", "object"], "maxProperties": 1, "additionalProperties": {"type": "null"}},
        "duration": {"type": ["string", "number"], "pattern": r"^\s*[0-9.]|\$\{", "minimum": 0, "examples": ["250ms", "30s", "5m"]},
        "size": {"type": ["string", "integer"], "pattern": r"^\s*[0-9.]|\$\{", "minimum": 1, "examples": ["64KiB", "2GiB"]},
    })
}

pub(super) fn section(keys: Vec<Declaration>) -> Value {
    let describe = |Declaration { name, mut shape, default, meaning }| {
        shape["description"] = meaning.into();
        if !default.is_empty() {
            shape["default"] = serde_json::from_str(default).unwrap_or_else(|_| default.into());
        }
        (name.to_owned(), shape)
    };
    let properties: Map<_, _> = keys.into_iter().map(describe).collect();
    json!({"type": ["object", "null"], "properties": properties, "additionalProperties": false})
}

pub(super) fn requiring(keys: &[&str], mut section: Value) -> Value {
    section["required"] = keys.into();
    section
}

/// Uses `allOf`, because draft-07 ignores all keywords next to a `$ref`.
pub(super) fn named(definition: &str) -> Value {
    json!({"allOf": [{"$ref": format!("#/definitions/{definition}")}]})
}

fn or_variable(shape: Value) -> Value {
    json!({"anyOf": [shape, {"$ref": "#/definitions/variable"}]})
}

pub(super) fn choice(words: &[&str]) -> Value {
    or_variable(json!({"enum": words}))
}

pub(super) fn boolean() -> Value {
    or_variable(json!({"enum": [true, false, "true", "false"]}))
}

pub(super) fn count(least: usize, most: usize) -> Value {
    or_variable(json!({"type": ["integer", "string"], "pattern": "^[0-9]+$", "minimum": least, "maximum": most}))
}

pub(super) fn word_or(word: &str, shape: Value) -> Value {
    json!({"anyOf": [{"enum": [word]}, shape]})
}

pub(super) fn one_or_list(item: Value) -> Value {
    json!({"anyOf": [item, {"type": "array", "items": item}]})
}

pub(super) fn map_of(value: Value) -> Value {
    json!({"type": ["object", "null"], "additionalProperties": value})
}
