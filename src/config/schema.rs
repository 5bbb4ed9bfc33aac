//! Builds the config's JSON Schema, for editors, from the key declarations.

use serde_json::{Value, json};

use super::instance::TopKeys;
use super::shape;

pub fn schema() -> Value {
    let mut schema = shape::requiring(&["upstreams"], shape::section(TopKeys::declarations()));
    schema["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    schema["title"] = "gpulb config".into();
    schema["patternProperties"] = json!({"^x-": {"description": "Ignored. Define YAML anchors here."}});
    schema["definitions"] = shape::definitions();
    schema
}

#[cfg(test)]
mod tests;
