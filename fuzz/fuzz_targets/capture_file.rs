//! Any bytes as a pcap or a pcapng file.

#![no_main]

use capture::Ports;

const STARTS: [&[u8]; 3] = [
    b"",
    b"\xD4\xC3\xB2\xA1\x02\0\x04\0\0\0\0\0\0\0\0\0\0\0\x04\0\x01\0\0\0",
    b"\x0A\x0D\x0D\x0A\x1C\0\0\0\x4D\x3C\x2B\x1A\x01\0\0\0\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF\x1C\0\0\0",
];

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let ports = Ports(vec!["1-65535".parse().expect("a range")]);
    for start in STARTS {
        let (file, mut segments) = ([start, data].concat(), 0);
        let read = capture::read_file(&file[..], &ports, |batch| {
            segments +=
                batch.iter().filter(|it| matches!(it, capture::Captured::Segment(_))).count()
                    as u64;
            true
        });
        assert!(read.ok().is_none_or(|summary| segments <= summary.packets));
    }
});
