use super::*;

const UPSTREAM: &str = "upstream = \"localhost:8000\"\n";

fn try_load(
    text: impl AsRef<[u8]>,
    variables: &[(&str, &str)],
    flags: &[(&str, &str)],
) -> Result<Config, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let variable =
        |name: &str| variables.iter().find(|(key, _)| *key == name).map(|(_, v)| (*v).into());
    let flag = |(key, value): &(&str, &str)| Override {
        source: "--set".into(),
        key: (*key).into(),
        value: (*value).into(),
    };
    load(Some(file.path()), variable, flags.iter().map(flag).collect())
        .map_err(|e| format!("{e:#}"))
}

#[test]
fn flags_beat_variables_which_beat_the_file() {
    let file = format!("{UPSTREAM}model = \"file\"\nprovider = \"file\"\nworkers = 1");
    let variables = [
        ("TOKENCLOCK_MODEL", "variable"),
        ("TOKENCLOCK_WORKERS", "2"),
        ("TOKENCLOCK_MEASURE", "false"),
        ("TOKENCLOCK_TIMEOUTS_SILENCE", "90s"),
        ("TOKENCLOCK_LABELS_MODELS", "[\"a\", \"b\"]"),
        ("TOKENCLOCK_PORT", "tcp://127.0.0.1:80"),
    ];
    let flags =
        [("model", "7"), ("tokenizers.llama-3.1", "t.json"), ("labels.headers.team", "x-team")];
    let config = try_load(&file, &variables, &flags).unwrap();
    assert_eq!((config.model.as_deref(), &*config.provider), (Some("7"), "file"));
    assert_eq!((config.workers, config.measure), (Some(2), false));
    assert_eq!(config.timeouts.silence, Some(Period::secs(90)));
    assert_eq!(config.labels.models, ["a", "b"]);
    assert_eq!(config.tokenizers["llama-3.1"], "t.json");
    assert_eq!(config.labels.headers["team"], "x-team");
}

#[test]
fn a_file_saved_on_windows_reads_the_same() {
    let clean = format!("{UPSTREAM}[limits]\nevent = \"1 MiB\"\n");
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let utf_16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [windows.into_bytes(), utf_16] {
        assert_eq!(try_load(saved, &[], &[]).unwrap(), try_load(&clean, &[], &[]).unwrap());
    }
}

#[test]
fn upstreams_are_read_as_they_were_meant() {
    for (typed, meant) in [
        ("localhost:8000", "http://localhost:8000"),
        ("http://localhost:8000/", "http://localhost:8000"),
        ("HTTP://localhost:8000/v1/", "http://localhost:8000"),
        ("https://models.example/v1", "https://models.example"),
        ("[::1]:8000", "http://[::1]:8000"),
    ] {
        assert_eq!(typed.parse::<UpstreamUrl>().unwrap().to_string(), meant);
    }
}

#[test]
fn each_mistake_gets_one_line_that_names_it() {
    for (text, expected) in [
        ("lisen = \"x\"", "line 2: unknown key `lisen`"),
        ("[timeouts]\nconnect = 5", "line 3: connect: \"5\" is not a duration"),
        ("[timeouts]\nconnect = \"0s\"", "timeouts.connect must be at least 1ms"),
        ("[limits]\nevent = \"big\"", "event: \"big\" is not a size"),
        ("listen = \"127.0.0.1:8000\"", "tokenclock's own address"),
        ("grpc_upstream = \"http://h/api\"", "the URL has a path"),
        ("grpc_upstream = \"h:99999\"", "port must be a number"),
        ("grpc_upstream = \"8000\"", "not a server's URL"),
        ("grpc_upstream = \"ftp://h\"", "must start with http://"),
        ("workers = 0", "workers must be from 1"),
        ("[tls]\ncert_file = \"c\"", "set both cert_file and key_file"),
        ("[labels.headers]\nuser = \"Authorization\"", "looks like a credential"),
        ("[labels.headers]\nuser = \"x-api-key\"", "looks like a credential"),
        ("[labels.headers]\noutcome = \"x-team\"", "already in use"),
        ("[buckets]\nduration = [2, 1]", "buckets.duration must be"),
        ("[[slo]]\nname = \"chat\"", "has no target"),
        ("model = \"unclosed", "line 2"),
    ] {
        let message = try_load(format!("{UPSTREAM}{text}"), &[], &[]).unwrap_err();
        assert!(message.contains(expected) && !message.contains('\n'), "{text}: {message}");
    }
    let without = try_load("", &[], &[]).unwrap();
    assert!(without.http_upstream().unwrap_err().to_string().starts_with("no upstream"));
    let message = try_load(UPSTREAM, &[("TOKENCLOCK_SHUTDOWN_GRACE", "soon")], &[]).unwrap_err();
    assert!(
        message.starts_with("TOKENCLOCK_SHUTDOWN_GRACE: \"soon\" is not a duration"),
        "{message}"
    );
    assert!(
        try_load(UPSTREAM, &[], &[("limits.evnt", "1")])
            .unwrap_err()
            .contains("unknown key `evnt`")
    );
}

#[test]
fn a_credential_in_a_url_is_not_repeated() {
    for url in ["http://user:hunter2@h", "http://h/?key=hunter2", "http://u:hunter2@h h"] {
        let message = try_load(format!("upstream = \"{url}\""), &[], &[]).unwrap_err();
        assert!(!message.contains("hunter2"), "{message}");
    }
}

/// In the example, `# key = value` is a default and `## ` starts prose or a sample value.
#[test]
fn the_example_shows_every_key_and_its_true_default() {
    let example = include_str!("../../../../config/tokenclock.toml");
    let uncommented: Vec<_> = example.lines().map(|l| l.strip_prefix("# ").unwrap_or(l)).collect();
    let config = try_load(uncommented.join("\n"), &[], &[]).unwrap();
    assert_eq!(Config { upstream: None, ..config }, Config::default());

    let defaults = serde_json::to_value(Config::default()).unwrap();
    for (name, value) in defaults.as_object().unwrap() {
        for key in value.as_object().into_iter().flat_map(|table| table.keys()).chain([name]) {
            let is_shown =
                [format!("{key} = "), format!("{key}]")].iter().any(|form| example.contains(form));
            assert!(is_shown, "{key} is missing from the example");
        }
    }
}
