#![no_main]

use base::budget::Budget;
use tokenclock_core::framing::SseEvents;
use tokenclock_fuzz::{LIMIT, however_cut};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    however_cut(data, |mut pieces| {
        let (mut parser, mut events) = (SseEvents::new(LIMIT, &Budget::new(0)), Vec::new());
        let result = pieces.try_for_each(|piece| {
            parser.push(piece, |event| {
                events.push(format!("{event:?}"));
                Ok(())
            })
        });
        (events, result.map(|()| parser.is_junk()))
    });
});
