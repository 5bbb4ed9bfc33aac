use std::collections::BTreeMap;

use proptest::collection::{btree_map, vec};
use proptest::option;
use proptest::prelude::*;
use prost::Message;
use serde_json::{Value, json};

use super::*;
use crate::protocol::json::Stop;
use crate::protocol::kserve;
use crate::protocol::scan::SequenceId;

type Parameters = BTreeMap<String, Parameter>;

#[derive(Clone, PartialEq, Message)]
struct Parameter {
    #[prost(bool, optional, tag = "1")]
    flag: Option<bool>,
    #[prost(int64, optional, tag = "2")]
    signed: Option<i64>,
    #[prost(string, optional, tag = "3")]
    text: Option<String>,
    #[prost(double, optional, tag = "4")]
    real: Option<f64>,
    #[prost(uint64, optional, tag = "5")]
    unsigned: Option<u64>,
}

#[derive(Clone, Message)]
struct Input {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(int64, repeated, packed = "false", tag = "3")]
    shape: Vec<i64>,
    #[prost(btree_map = "string, message", tag = "4")]
    parameters: Parameters,
    #[prost(bytes = "vec", tag = "5")]
    contents: Vec<u8>,
}

#[derive(Clone, Message)]
struct Output {
    #[prost(btree_map = "string, message", tag = "2")]
    parameters: Parameters,
}

#[derive(Clone, Message)]
struct Infer {
    #[prost(string, tag = "1")]
    model: String,
    #[prost(btree_map = "string, message", tag = "4")]
    parameters: Parameters,
    #[prost(message, repeated, tag = "5")]
    inputs: Vec<Input>,
    #[prost(message, repeated, tag = "6")]
    outputs: Vec<Output>,
    #[prost(bytes = "vec", repeated, tag = "7")]
    raw: Vec<Vec<u8>>,
    #[prost(fixed32, tag = "90")]
    unknown: u32,
}

const TRICKY: &str = r#"[a-c"\\{}\[\],: é\n]{0,8}"#;

/// Generates every key in every position, including positions where the parser must ignore it.
fn parameters() -> impl Strategy<Value = Parameters> {
    let key = prop_oneof!["sequence_(id|start|end)", "shared_memory_region", TRICKY];
    let none = Parameter::default;
    let value = prop_oneof![
        any::<bool>().prop_map(move |flag| Parameter { flag: Some(flag), ..none() }),
        (0..3_i64).prop_map(move |signed| Parameter { signed: Some(signed), ..none() }),
        any::<u64>().prop_map(move |unsigned| Parameter { unsigned: Some(unsigned), ..none() }),
        TRICKY.prop_map(move |text| Parameter { text: Some(text), ..none() }),
        Just(Parameter { real: Some(0.5), ..none() }),
    ];
    btree_map(key, value, 0..6)
}

fn requests() -> impl Strategy<Value = Infer> {
    let bytes = || vec(any::<u8>(), 0..300);
    let input = (TRICKY, vec(any::<i64>(), 0..3), parameters(), bytes())
        .prop_map(|(name, shape, parameters, contents)| Input { name, shape, parameters, contents });
    let output = parameters().prop_map(|parameters| Output { parameters });
    ("[a-z]{1,5}", parameters(), vec(input, 0..3), vec(output, 0..3), vec(bytes(), 0..3), 0..2_u32).prop_map(
        |(model, parameters, inputs, outputs, raw, unknown)| Infer { model, parameters, inputs, outputs, raw, unknown },
    )
}

fn expected(request: &Infer) -> Facts {
    let flag = |key| request.parameters.get(key).and_then(|value| value.flag).unwrap_or(false);
    let sequence = request.parameters.get("sequence_id").and_then(|id| {
        let number = id.signed.map(|id| id as u64).or(id.unsigned).filter(|id| *id != 0).map(SequenceId::Number);
        number.or(id.text.clone().filter(|id| !id.is_empty()).map(SequenceId::Text))
    });
    let tensors = request
        .inputs
        .iter()
        .map(|input| &input.parameters)
        .chain(request.outputs.iter().map(|output| &output.parameters));
    let regions = tensors.filter_map(|parameters| parameters.get("shared_memory_region")?.text.clone()).collect();
    Facts {
        model: Some(request.model.clone()),
        regions,
        sequence,
        starts: flag("sequence_start"),
        ends: flag("sequence_end"),
    }
}

/// Encodes the request with its fields in random order. This works because protobuf merges concatenated messages.
fn shuffled(request: &Infer, seed: u64) -> Vec<u8> {
    let Infer { model, parameters, inputs, outputs, raw, unknown } = request.clone();
    let none = Infer::default;
    let mut parts = [
        Infer { model, ..none() },
        Infer { parameters, ..none() },
        Infer { inputs, ..none() },
        Infer { outputs, ..none() },
        Infer { raw, ..none() },
        Infer { unknown, ..none() },
    ];
    fastrand::Rng::with_seed(seed).shuffle(&mut parts);
    parts.iter().flat_map(Message::encode_to_vec).collect()
}

fn as_json(request: &Infer) -> Value {
    let value = |p: &Parameter| {
        [json!(p.flag), json!(p.signed), json!(p.text), json!(p.real), json!(p.unsigned)]
            .into_iter()
            .find(|v| !v.is_null())
    };
    let object = |parameters: &Parameters| {
        Value::from_iter(parameters.iter().map(|(key, parameter)| (key.clone(), value(parameter))))
    };
    let decoy = json!({ "parameters": { "sequence_id": 9, "shared_memory_region": "decoy" } });
    let input = |input: &Input| json!({ "name": input.name, "data": [input.contents, [decoy]], "parameters": object(&input.parameters) });
    let outputs: Vec<_> =
        request.outputs.iter().map(|output| json!({ "parameters": object(&output.parameters) })).collect();
    json!({ "inputs": request.inputs.iter().map(input).collect::<Vec<_>>(), "outputs": outputs, "parameters": object(&request.parameters), "z": decoy })
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_message_is_read_in_any_order_chunking_and_compression(
        request in requests(),
        seed: u64,
        encoding in option::of(prop_oneof![Just(Encoding::Gzip), Just(Encoding::Deflate)]),
    ) {
        let first = framed(&shuffled(&request, seed), encoding);
        let (facts, fed) = scanned(Schema::Infer, encoding, &first.repeat(2), seed);
        prop_assert_eq!(facts, expected(&request));
        prop_assert!(fed <= first.len());
    }

    #[test]
    fn json_is_read_however_it_is_laid_out_and_a_part_of_it_is_never_taken_for_all(request in requests(), cut: usize) {
        for text in [as_json(&request).to_string(), format!("{:#}", as_json(&request))] {
            prop_assert_eq!(kserve::read_infer(text.as_bytes()), Ok(Facts { model: None, ..expected(&request) }));
            prop_assert_eq!(kserve::read_infer(&text.as_bytes()[..cut % text.len()]), Err(Stop::Incomplete));
        }
    }
}

#[test]
fn a_last_raw_tensor_need_not_be_held() {
    let request = Infer { model: "m".to_owned(), raw: vec![vec![0; 1 << 20]], ..Infer::default() };
    assert!(scanned(Schema::Infer, None, &framed(&request.encode_to_vec(), None), 1).1 < 250);
}

#[test]
fn what_servers_accept_beyond_json_hides_no_sequence() {
    let text = br#"{"inputs": [{"data": [NaN, -Infinity, "\ud800"]}], "p\u0061rameters": {"sequence_id": 7}}"#;
    assert_eq!(kserve::read_infer(text).unwrap().sequence, Some(SequenceId::Number(7)));
    assert_eq!(kserve::read_infer(&b"[".repeat(1 << 20)), Err(Stop::Incomplete));
}

#[test]
fn a_message_of_endless_tiny_fields_is_given_up() {
    let mut scanner = Scanner::new(Schema::Infer, None, usize::MAX);
    scanner.feed(&framed(&[0x78, 0].repeat(1 << 18), None));
    assert_eq!(scanner.scan_state(), ScanState::OverLimit);
}

#[test]
fn a_message_that_inflates_beyond_the_limit_is_given_up() {
    let input = Input { contents: vec![0; 1 << 20], ..Input::default() };
    let mut scanner = Scanner::new(Schema::Infer, Some(Encoding::Gzip), 1000);
    scanner.feed(&framed(&Infer { inputs: vec![input], ..Infer::default() }.encode_to_vec(), Some(Encoding::Gzip)));
    assert_eq!(scanner.scan_state(), ScanState::OverLimit);
}
