#![no_main]

use tokenclock_core::framing::FormFields;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    tokenclock_fuzz::however_cut(data, |mut pieces| {
        let mut parser =
            FormFields::new("multipart/form-data; boundary=b", &["m"]).expect("a form");
        let mut forms = Vec::new();
        let result = pieces.try_for_each(|piece| {
            parser.push(piece, |form| {
                forms.push((form.field("m").map(str::to_owned), form.length));
                Ok(())
            })
        });
        (forms, result)
    });
});
