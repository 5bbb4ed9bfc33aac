//! Tests that the JSON Schema agrees with the config reader.

use std::collections::BTreeSet;
use std::path::Path;

use super::*;
use crate::config::{Config, Document};

/// Reads a minimal valid config that has `value` at `path`.
fn read(path: &[&str], value: Value) -> Result<Config, String> {
    let mut config = json!({"upstreams": {"m": {"command": "serve"}}});
    if path.contains(&"servers") {
        config["upstreams"]["m"] = json!({});
    }
    if path.contains(&"match") {
        config["upstreams"]["other"] = json!({"command": "serve", "match": {"path_prefix": "/other"}});
    }
    if path.len() > 1 && path[0] == "api_keys" {
        config["api_keys"] = json!({"name": "a", "key": "secret"});
    }
    *path.iter().fold(&mut config, |section, key| &mut section[*key]) = value;
    let document = Document::decode("f.yaml", config.to_string().as_bytes())?;
    Config::from_document(&document, Path::new("/"), &|_| None).map_err(|error| error.message)
}

/// Every shape in the schema, with the path of the key that it is for.
fn shapes<'a>(path: Vec<&'a str>, shape: &'a Value, all: &mut Vec<(Vec<&'a str>, &'a Value)>) {
    let below = |key| [path.as_slice(), &[key]].concat();
    shape["properties"].as_object().into_iter().flatten().for_each(|(key, shape)| shapes(below(key), shape, all));
    shape["anyOf"].as_array().into_iter().flatten().for_each(|shape| shapes(path.clone(), shape, all));
    if path == ["upstreams"] {
        shapes(below("m"), &shape["additionalProperties"], all);
    }
    all.push((path, shape));
}

/// The list that ends a message about an unknown word.
fn offered(message: &str) -> BTreeSet<&str> {
    message.rsplit(": ").next().unwrap().trim_end_matches(')').split(", ").collect()
}

#[test]
fn it_has_the_readers_keys_words_ranges_and_defaults() {
    let (schema, mut all) = (schema(), Vec::new());
    shapes(Vec::new(), &schema, &mut all);
    assert!(all.len() > 100);
    for (path, shape) in all {
        let refusal = |value| read(&path, value).err().unwrap_or_else(|| panic!("{path:?} takes too much"));
        if let Some(keys) = shape["properties"].as_object() {
            assert_eq!(offered(&refusal(json!({"?": 1}))), keys.keys().map(String::as_str).collect(), "{path:?}");
        }
        let words = shape["enum"].as_array().map_or(&[][..], Vec::as_slice);
        if words.len() > 1 {
            assert_eq!(offered(&refusal("?".into())), words.iter().filter_map(Value::as_str).collect(), "{path:?}");
        }
        let range = shape["minimum"].as_i64().zip(shape["maximum"].as_i64());
        if let Some((least, most)) = range {
            assert!(refusal((most + 1).into()).contains(&format!("from {least} to {most}")), "{path:?}");
        }
        for value in words.iter().chain(shape.get("default")) {
            assert_eq!(read(&path, value.clone()).err(), None, "{path:?}: {value}");
        }
    }
}
