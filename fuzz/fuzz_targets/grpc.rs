#![no_main]

use base::budget::Budget;
use tokenclock_core::framing::{Encoding, GrpcMessages};
use tokenclock_fuzz::{LIMIT, however_cut};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    however_cut(data, |mut pieces| {
        let (mut parser, mut messages) =
            (GrpcMessages::new(Encoding::Identity, LIMIT, &Budget::new(0)), Vec::new());
        let result = pieces.try_for_each(|piece| {
            parser.push(piece, |message| {
                messages.push(message.map(<[u8]>::to_vec));
                Ok(())
            })
        });
        (messages, result)
    });
});
