#![no_main]

use base::budget::Budget;
use tokenclock_core::framing::{Encoding, GrpcMessages, Inflater};

const LIMIT: usize = 100_000;

// How much a decoder yields before it notices damage depends on the cuts, so only the limit is checked.
libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((size, input)) = data.split_first() else { return };
    for encoding in [Encoding::Gzip, Encoding::Deflate, Encoding::Zstd] {
        let (mut inflater, mut produced) = (
            Inflater::new(encoding, LIMIT, &Budget::new(1 << 20))
                .ok()
                .flatten()
                .expect("a decoder"),
            0,
        );
        _ = input.chunks(usize::from(*size) + 1).try_for_each(|piece| {
            inflater.push(piece, |plain| {
                produced += plain.len();
                Ok(())
            })
        });
        assert!(produced <= LIMIT);
        _ = GrpcMessages::new(encoding, LIMIT, &Budget::new(1 << 20)).push(input, |_| Ok(()));
    }
});
