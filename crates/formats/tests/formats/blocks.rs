use std::fs;

use serde_json::{Value, json};
use spillway_formats::{Encoding, Matrix};

fn is_of(case: &Value, encoding: Encoding) -> bool {
    match encoding {
        Encoding::Affine { bits, group, float } => {
            let float = Encoding::Float(float).to_string();
            case["bits"] == bits && case["group"] == group && case["float"] == float
        }
        _ => case["encoding"] == encoding.to_string(),
    }
}

#[test]
fn every_encoding_decodes_exactly_as_its_makers_do_at_any_alignment() {
    let read = |name: &str| fs::read(crate::fixtures().join("blocks").join(name)).unwrap();
    let cases: Vec<Value> = serde_json::from_slice(&read("index.json")).unwrap();
    for encoding in Encoding::all() {
        let case = cases.iter().find(|case| is_of(case, encoding)).expect("a fixture");
        assert_eq!(case["gguf_id"], json!(encoding.format().gguf_id), "{encoding}");
        let expected = read(case["expected"].as_str().unwrap());
        let expected: Vec<_> =
            expected.as_chunks().0.iter().map(|b| f32::from_le_bytes(*b)).collect();
        for padding in [0, 1] {
            let planes = [0, 1, 2].map(|plane| {
                [vec![0; padding], case["planes"][plane].as_str().map(read).unwrap_or_default()]
                    .concat()
            });
            let planes = planes.each_ref().map(|plane| &plane[padding..]);
            let [rows, columns] =
                ["rows", "columns"].map(|key| case[key].as_u64().unwrap() as usize);
            let matrix = Matrix::new(rows, columns, encoding);
            assert_eq!(planes.map(<[u8]>::len), matrix.planes.map(|it| it.bytes), "{encoding}");
            let mut found = vec![f32::NAN; expected.len()];
            // Two slices, the second of which starts inside any tile that has several rows.
            let (first, second) = found.split_at_mut(columns);
            for (part, out) in [(matrix.slice(0..1), first), (matrix.slice(1..rows), second)] {
                let bytes = |at: usize| {
                    &planes[at][part.planes[at].offset as usize..][..part.planes[at].bytes]
                };
                part.dequantize([0, 1, 2].map(bytes), out);
            }
            for (index, (found, expected)) in found.iter().zip(&expected).enumerate() {
                assert_eq!(found, expected, "{encoding}, weight {index}");
            }
        }
    }
}
