#![no_main]

use base::budget::Budget;
use serde_json::{Map, Value};
use tokenclock_core::framing::{JsonLimits, JsonValues, Keep};
use tokenclock_fuzz::{LIMIT, however_cut};

fn policy(name: &[u8]) -> Keep {
    match name.first() {
        Some(b'n') => Keep::Nothing,
        Some(b'a') => Keep::Aside,
        Some(b'o') => Keep::Outline,
        _ => Keep::All,
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let limits = JsonLimits { value: LIMIT, kept: LIMIT * 8, aside: 50, depth: 8 };
    let parsed = however_cut(data, |mut pieces| {
        let (mut parser, mut values) =
            (JsonValues::new(policy, limits, &Budget::new(0)), Vec::new());
        let result = pieces.try_for_each(|piece| {
            parser.push(piece, |value| {
                values.push((
                    value.kept.to_vec(),
                    value.aside.map(|aside| aside.to_vec()),
                    value.shape,
                    value.length,
                ));
                Ok(())
            })
        });
        (values, result)
    });
    // A real parser must find the same kept members in the skimmed object as in the original.
    if let Some((values, Ok(()))) = parsed
        && let Ok(original) = serde_json::from_slice::<Map<String, Value>>(&data[1..])
    {
        let skimmed: Value = serde_json::from_slice(&values[0].0).expect("valid JSON stays valid");
        for (name, value) in
            original.iter().filter(|(name, _)| policy(name.as_bytes()) == Keep::All)
        {
            assert_eq!(&skimmed[name], value);
        }
    }
});
