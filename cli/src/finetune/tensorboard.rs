//! The records of TensorBoard's event file. They have no wall time, so that the same run gives the same bytes.

use prost::Message;

#[derive(Message)]
struct Event {
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

/// A TFRecord: the length and the data, each with its masked checksum.
fn record(event: &Event) -> Vec<u8> {
    let checksum = |bytes: &[u8]| {
        crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xA282_EAD8).to_le_bytes()
    };
    let data = event.encode_to_vec();
    let length = (data.len() as u64).to_le_bytes();
    [&length[..], &checksum(&length), &data, &checksum(&data)].concat()
}

/// What a file starts with.
pub fn header() -> Vec<u8> {
    record(&Event { file_version: Some("brain.Event:2".to_owned()), ..Event::default() })
}

pub fn scalars(step: usize, scalars: impl IntoIterator<Item = (String, f64)>) -> Vec<u8> {
    let scalar = |(tag, value): (String, f64)| Scalar { tag, simple_value: Some(value as f32) };
    let summary = Summary { values: scalars.into_iter().map(scalar).collect() };
    record(&Event { step: step as i64, file_version: None, summary: Some(summary) })
}
