//! Files of records: reading them, `compare` and `report`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use proptest::prelude::*;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;
use serde_json::{Value, json};
use tempfile::TempDir;
use undivided_lab::{Style, Summary, report, summarize};

/// As kernels-benchmark-tools writes them, by way of Python's JSON.
const FOREIGN: &str = r#"{"ts": "2025-10-02T15:00:00Z", "run": "a1", "impl": "flash", "tags": {}, "wl": {"name": "flux_L128", "batch": 1, "seq_len": 1000, "heads": 10, "head_dim": 100, "dtype": "bfloat16", "device": "cuda", "seed": 0}, "env": {"torch": "2.8.0", "gpu": "NVIDIA L4"}, "lat_ms": {"p10": 0.39, "p50": 0.4, "p90": 0.41, "mean": 0.4, "reps": 5, "warmup": 2}, "compile_ms": 1.5, "peak_bytes": 8, "ok": true, "absmax": 0.0625, "corr": {"ok": true, "ref": "sdpa_math_fp32"}, "err": null}
{"ts": "2025-10-02T15:00:00Z", "run": "a1", "impl": "NaN \"é\\", "wl": {"name": "flux_L128", "batch": 1, "seq_len": 1000, "heads": 10, "head_dim": 100, "dtype": "bfloat16", "device": "cuda", "seed": 0}, "env": {"torch": "2.8.0", "gpu": "NVIDIA L4"}, "lat_ms": {"p50": 2e-1, "raw_times": [0.2]}, "ok": false, "absmax": NaN, "corr": {"mae": -Infinity}, "err": null}
"#;

/// Seven samples within 0.3% of `time`, in milliseconds.
fn record(name: &str, time: f64) -> Value {
    let times = [-3.0, 1.0, 0.0, 3.0, -1.0, 2.0, -2.0].map(|step| time * (1.0 + step / 1e3));
    json!({
        "ts": "2026-01-01T00:00:00Z", "run": "1", "impl": "undivided", "ok": true, "absmax": 1e-3, "share_of_peak": 0.5,
        "wl": {"name": name, "dtype": "float16", "device": "cuda:0", "flops": 1_000_000_000},
        "env": {"gpu": "H100"}, "lat_ms": {"p50": time, "raw_times": times},
    })
}

fn with(mut record: Value, pointer: &str, value: impl Into<Value>) -> Value {
    *pointer.split('.').fold(&mut record, |part, key| &mut part[key]) = value.into();
    record
}

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn text(&self, name: &str, text: impl AsRef<[u8]>) -> PathBuf {
        let path = self.0.path().join(name);
        fs::write(&path, text).unwrap();
        path
    }

    fn file(&self, name: &str, records: &[Value]) -> PathBuf {
        self.text(name, records.iter().map(|record| format!("{record}\n")).collect::<String>())
    }

    /// The exit status, the output with single spaces, and the standard error.
    fn run(&self, arguments: &str) -> (i32, String, String) {
        let mut command = Command::new(env!("CARGO_BIN_EXE_undivided"));
        let output = command.args(arguments.split(' ')).current_dir(self.0.path()).output().unwrap();
        let [text, errors] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        let lines: Vec<_> = text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
        (output.status.code().unwrap(), lines.join("\n"), errors)
    }

    fn compare(&self, old: &[Value], new: &[Value], options: &str) -> (i32, String, String) {
        let _ = [self.file("old.jsonl", old), self.file("new.jsonl", new)];
        self.run(&format!("compare old.jsonl new.jsonl{options}"))
    }

    fn report(&self, file: &Path, ending: &str) -> String {
        let out = self.0.path().join(format!("report.{ending}"));
        report(&[file.into()], &out, &Style::default()).unwrap();
        fs::read_to_string(out).unwrap()
    }
}

#[track_caller]
fn assert_has(text: &str, words: &[&str]) {
    words.iter().for_each(|word| assert!(text.contains(word), "{word:?} is not in:\n{text}"));
}

#[test]
fn compare_gives_each_verdict_and_puts_the_worst_first() {
    let failing = |name| with(record(name, 1.0), "ok", false);
    let noisy = with(record("noisy", 1.0), "lat_ms.raw_times", [0.7, 0.9, 1.1, 1.3, 1.5]);
    let resized = |rows| with(record("resized", f64::from(rows)), "wl.rows", rows);
    let mut old =
        ["faster", "same", "noisy", "slower", "slowest", "gone", "broken"].map(|name| record(name, 1.0)).to_vec();
    old.extend([failing("mended"), failing("bad"), resized(1)]);
    let times = [("faster", 0.9), ("same", 1.01), ("slower", 1.1), ("slowest", 2.0), ("mended", 1.0), ("added", 1.0)];
    let mut new = times.map(|(name, time)| record(name, time)).to_vec();
    new.extend([noisy, failing("broken"), failing("bad"), resized(2)]);

    let (status, text, errors) = Folder::new().compare(&old, &new, "");
    let order: Vec<_> = text.lines().skip(1).take(11).map(|line| line.split(' ').next().unwrap()).collect();
    assert_eq!(order.join(" "), "broken gone slowest slower bad noisy resized same faster mended added");
    assert_eq!((status, errors.as_str()), (1, ""));
    assert_has(&text, &["1000.0 µs 1100.0 µs 1.100 1.096 to 1.104 slower", "the workloads differ in rows"]);
    assert_has(
        &text,
        &["1 newly failing, 1 missing, 2 slower, 1 still failing, 2 inconclusive, 1 same, 1 faster, 1 fixed, 1 new"],
    );
}

#[test]
fn only_a_regression_a_new_failure_or_a_missing_entry_exits_with_1() {
    let (folder, one) = (Folder::new(), record("a", 1.0));
    let failing = with(one.clone(), "ok", false);
    let peer = with(one.clone(), "impl", "peer");
    let skipped = with(with(peer.clone(), "ok", false), "err", json!({"type": "Unsupported", "msg": ""}));
    let later = |record| with(record, "ts", "2026-02-01T00:00:00Z");
    for (old, new, options, status) in [
        (&one, vec![one.clone(), record("b", 1.0)], "", 0),
        (&one, vec![record("a", 0.5)], "", 0),
        (&one, vec![record("a", 1.1)], "", 1),
        (&one, vec![record("a", 1.1)], " --threshold 0.2", 0),
        (&one, vec![record("a", 1.1), one.clone()], "", 0),
        (&one, vec![later(record("a", 1.1)), one.clone()], "", 1),
        (&one, vec![with(one.clone(), "wl.dtype", "torch.Float16")], "", 0),
        (&one, vec![with(one.clone(), "warnings", ["too fast"])], "", 1),
        (&one, vec![record("b", 1.0)], "", 1),
        (&one, vec![failing.clone()], "", 1),
        (&failing, vec![failing.clone()], "", 0),
        (&peer, vec![skipped.clone()], "", 1),
        (&skipped, vec![skipped.clone()], "", 0),
        (&one, vec![one.clone()], " --threshold 3", 2),
        (&one, vec![], "", 2),
    ] {
        assert_eq!(folder.compare(std::slice::from_ref(old), &new, options).0, status, "{old} against {new:?}");
    }
    let (status, text, errors) =
        folder.compare(std::slice::from_ref(&one), &[with(one.clone(), "env.gpu", "A100")], " --format markdown");
    assert_eq!((status, errors.as_str()), (0, "warning: the machines differ: gpu H100 against A100\n"));
    assert_has(&text, &["**Warning:**", "| a | undivided | 1000.0 µs | 1000.0 µs | 1.000 |"]);
}

#[test]
fn an_option_that_only_one_record_sets_makes_another_problem() {
    let (plain, masked) = ([record("a", 3.0)], [with(record("a", 1.0), "wl.function", "sparse")]);
    for (old, new) in [(&plain, &masked), (&masked, &plain)] {
        let (status, text, _) = Folder::new().compare(old, new, "");
        assert!(status == 0 && text.contains("the workloads differ in function"), "{text}");
    }
}

#[test]
fn cpu_contention_explains_a_slowdown() {
    let on_cpu = |time, waited| [with(with(record("a", time), "wl.device", "cpu"), "lat_ms.waited", waited)];
    let folder = Folder::new();
    assert_has(&folder.compare(&on_cpu(1.0, 0.0), &on_cpu(2.0, 0.5), "").1, &["inconclusive other processes"]);
    assert_eq!(folder.compare(&on_cpu(1.0, 0.9), &on_cpu(1.5, 0.9), "").0, 0);
    assert_eq!(folder.compare(&on_cpu(1.0, 0.0), &on_cpu(2.0, 0.0), "").0, 1);
}

#[test]
fn noise_seldom_raises_an_alarm_and_seldom_hides_a_tenth() {
    let (folder, mut random) = (Folder::new(), SmallRng::seed_from_u64(0));
    let mut alarms = |noise: f64, factor: f64| {
        let mut run = |name, factor: f64| {
            let entry = |at: usize| {
                let mut normal = || random.sample::<f64, _>(StandardNormal);
                let level = noise / 2.0 * normal() + if at == 0 { factor.ln() } else { 0.0 };
                // One sample in ten is disturbed.
                let times: Vec<_> = (0..7)
                    .map(|_| (level + noise * normal() + f64::from(normal() > 1.28) * 5.0 * noise).exp())
                    .collect();
                with(record(&at.to_string(), 1.0), "lat_ms.raw_times", times)
            };
            folder.file(name, &(0..13).map(entry).collect::<Vec<_>>())
        };
        let mut alarm = |_: &usize| {
            let files = [run("old.jsonl", 1.0), run("new.jsonl", factor)];
            folder.run(&format!("compare {} {}", files[0].display(), files[1].display())).0 == 1
        };
        (0..100).filter(&mut alarm).count()
    };
    let [quiet, loud, slower] = [alarms(0.005, 1.0), alarms(0.1, 1.0), alarms(0.005, 1.1)];
    assert!(quiet == 0 && loud < 5 && slower >= 90, "of 100: {quiet}, {loud} and {slower}");
}

#[test]
fn files_read_the_same_however_they_were_saved() {
    let folder = Folder::new();
    let clean = folder.report(&folder.text("clean.jsonl", FOREIGN), "md");
    assert_has(
        &clean,
        &["| flux_L128 | flash | ok | 6.2e-2 | 400.0 µs | 10.0 |", r#"| NaN "é\\ | **FAIL** |"#, "NVIDIA L4"],
    );
    let wide: Vec<_> = format!("\u{FEFF}{FOREIGN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        FOREIGN.replace('\n', "\r\n"),
        FOREIGN.replace('\n', "\r"),
        FOREIGN.trim_end().into(),
        format!("\u{FEFF}{}", FOREIGN.replace('\n', "\n \t\n\u{FEFF}")),
        FOREIGN.replace(": 1000,", ": 1000.0,").replace(r#"{"ts""#, r#"{"format": 1.0, "ts""#),
        FOREIGN.replacen("bfloat16", "BFloat16", 1),
    ];
    for bytes in texts.map(String::into_bytes).into_iter().chain([wide]) {
        assert_eq!(folder.report(&folder.text("saved.jsonl", bytes), "md"), clean);
    }
}

#[test]
fn a_last_line_may_be_cut_anywhere_and_other_damage_is_an_error() {
    let (folder, (first, second)) = (Folder::new(), FOREIGN.split_once('\n').unwrap());
    for length in first.len() + 2..FOREIGN.len() - 1 {
        let Summary { latencies: entries, warnings, .. } =
            summarize(&[folder.text("cut.jsonl", &FOREIGN.as_bytes()[..length])], None).unwrap();
        assert!(entries.len() == 1 && warnings[0].contains("cut.jsonl, line 2: the last line is cut off"), "{length}");
    }
    for (line, words) in [
        (first[..90].to_owned(), "EOF"),
        ("impl,wl".into(), "a JSON object"),
        (format!("{first}{first}"), "trailing characters"),
        (first.replace(r#""ok": true, "absmax""#, r#""absmax""#), "missing field `ok`"),
        (first.replace("0.4,", "-0.4,"), "got -0.4"),
        (first.replace("0.4,", "\"0.4\","), "invalid type: string"),
        (with(record("a", 1.0), "wl", 3).to_string(), "expected wl to be an object, got 3"),
        (with(record("a", 1.0), "format", 2).to_string(), "a newer undivided"),
        (with(record("a", 1.0), "impl", "x".repeat(5 << 20)).to_string(), "a record of at most"),
    ] {
        let error =
            summarize(&[folder.text("bad.jsonl", format!("{first}\n\n{line}\n{second}?\n"))], None).unwrap_err();
        assert_has(&error.to_string(), &["bad.jsonl, line 3: ", words]);
    }
    assert_has(&folder.run("report none.jsonl --out a.svg").2, &["none.jsonl cannot be read"]);
    assert_has(&folder.run("report cut.jsonl --out cut.jsonl").2, &[".html, .svg or .md, got cut.jsonl"]);
}

#[test]
fn appending_repairs_the_last_line() {
    let folder = Folder::new();
    for (length, entries, is_cut) in [(FOREIGN.len() - 30, 2, true), (FOREIGN.len() - 1, 3, false)] {
        let path = folder.text("kept.jsonl", &FOREIGN[..length]);
        let (status, _, errors) = folder.run("bench hub --filter plain_small --device cpu --rounds 1 --out kept.jsonl");
        let Summary { latencies: found, warnings, .. } = summarize(&[path], None).unwrap();
        assert_eq!((status, errors.contains("cut off"), found.len(), warnings.len()), (0, is_cut, entries, 0));
    }
}

#[test]
fn names_stay_text() {
    let (folder, name) = (Folder::new(), "</text><b x='\"'>&*a*|[b](c)\n\u{1b}");
    let mut odd = record(name, 1.0);
    for key in ["impl", "kernel", "wl.suite", "wl.dtype", "env.gpu"] {
        odd = with(odd, key, name);
    }
    let raised = with(with(odd.clone(), "wl.name", "b"), "err", json!({"type": name, "msg": name}));
    let file = folder.file("odd.jsonl", &[odd, raised]);
    for ending in ["html", "svg", "md"] {
        let page = folder.report(&file, ending);
        assert!(!page.contains("<b ") && !page.contains('\u{1b}'), "{page}");
        let rest = if ending == "md" { r"&amp;\*a\*\|\[b\](c) " } else { "&amp;*a*|[b](c) " };
        assert_has(&page, &["&lt;/text&gt;&lt;b x=", rest, "ERROR"]);
    }
}

/// For each of two numbers of rows, a peer that is seven times slower at one number of columns.
fn sweep(columns: usize) -> Vec<Value> {
    let points = [1, 2].into_iter().flat_map(|rows| (1..=columns).map(move |column| (rows, column)));
    let both = |(rows, column): (usize, usize)| {
        let sizes = json!({"name": format!("{rows}x{column}"), "suite": "sweep_mm", "rows": rows, "columns": column, "flops": 1_000_000_000});
        let peer = with(record("", if column == 3 { 14.0 } else { 2.0 }), "impl", "peer");
        [with(record("", 1.0), "ok", column != 2), peer].map(|record| with(record, "wl", sizes.clone()))
    };
    points.flat_map(both).collect()
}

#[test]
fn a_report_shows_speeds_cliffs_and_failures() {
    let folder = Folder::new();
    let file = folder.file("sweep.jsonl", &sweep(4));
    let [html, svg, markdown] = ["HTML", "svg", "md"].map(|ending| folder.report(&file, ending));
    let cliff = "Cliff: peer falls by 86%, from 0.500 TFLOP/s at 2x2 to 0.071 TFLOP/s at 2x3.";
    for page in [&html, &markdown] {
        assert_has(page, &["2 of 16 results failed", cliff, "undivided has 3.83× the speed"]);
    }
    assert_has(&markdown, &["| 1x1 | undivided | ok | 1.0e-3 | 1000.0 µs | 1.000 | 2.00× | 50% |"]);
    assert_has(&html, &["Time in ms", "TFLOP/s, higher", "Speed-up over", "Share of the card", "Largest error"]);
    assert!(!["http", "src=", "url(", "<script", "<link"].iter().any(|outside| html.contains(outside)));
    assert_has(&svg, &["sweep_mm, rows 2", ">columns<", "✕ FAIL undivided on 1x2"]);
    assert_eq!(["class=\"cliff\"", "class=\"cross\""].map(|mark| svg.matches(mark).count()), [2, 4]);

    let large = folder.report(&folder.file("large.jsonl", &sweep(5000)), "html");
    assert_has(&large, &[cliff, "15000 more rows are left out"]);
    assert!(large.len() < 3 << 20);
}

#[test]
fn workloads_with_one_name_and_other_machines_stay_apart() {
    let folder = Folder::new();
    let sized = |rows| with(record("a", 1.0), "wl.rows", rows);
    let file = folder.file("both.jsonl", &[sized(1), sized(2), with(sized(1), "env.gpu", "A100")]);
    assert_has(&folder.report(&file, "md"), &["| a (2) |", "H100", "A100", "All 3 results passed"]);
}

#[test]
fn summaries_and_reports_show_the_spread_the_type_the_clock_and_the_baseline() {
    let timed = |name: &str, time, clock: &str| with(with(record("a", time), "impl", name), "lat_ms.clock", clock);
    let folder = Folder::new();
    let files = [folder.file("a.jsonl", &[timed("mine", 1.0, "graph"), timed("base", 2.5, "events")])];
    let rows = summarize(&files, Some("base")).unwrap().table.split_whitespace().collect::<Vec<_>>().join(" ");
    assert_has(&rows, &["mine a 1.0000 True 1.000 0.6% float16 graph 2.50x timed by graph, but base by events"]);
    assert_eq!(folder.run("report a.jsonl --baseline base --out a.md").0, 0);
    let page = fs::read_to_string(folder.0.path().join("a.md")).unwrap();
    assert_has(&page, &["speed-up over base", "mine has 2.50× the speed of base", "| 0.6% | float16 | graph |"]);
    assert_has(&folder.report(&files[0], "svg"), &["mine (graph)", "base (events)"]);
    let (status, _, errors) = folder.run("report a.jsonl --baseline other --out a.md");
    assert!(status == 2 && errors.contains("(base, mine)"), "{errors}");
}

#[test]
fn long_names_that_start_alike_get_labels_that_differ() {
    let long = |ending: &str| format!("{}_{ending}_{}", "n".repeat(70), "t".repeat(40));
    let entry = |workload, kernel| with(record(&long(workload), 1.0), "impl", long(kernel));
    let folder = Folder::new();
    let file = folder.file("a.jsonl", &[entry("w1", "k1"), entry("w2", "k1"), entry("w1", "k2"), entry("w2", "k2")]);
    let chart = folder.report(&file, "svg");
    let texts: Vec<_> = chart.split("</text>").filter_map(|before| Some(before.rsplit_once('>')?.1)).collect();
    for part in ["_w1_", "_w2_", "_k1_", "_k2_"] {
        assert!(texts.iter().any(|text| text.contains(part) && text.contains('…')), "{part} is not in {texts:#?}");
    }
}

#[test]
fn no_command_overwrites_a_file_that_holds_something_else() {
    let folder = Folder::new();
    folder.file("a.jsonl", &[record("a", 1.0)]);
    let bench = "bench basics --filter vector_add --device cpu --rounds 1";
    for (command, name, text) in [
        (bench, "mine.toml", "[[workload]]\nname = \"a\""),
        (bench, "config.json", "{\n  \"hidden_size\": 8\n}"),
        (bench, "compact.json", "{\"hidden_size\": 8}"),
        (bench, "cut.json", "{\"hidden_size\": 8"),
        ("sweep mm --rows 8 --inner 8 --columns 8 --device cpu", "data.jsonl", "{\"text\": \"a\"}\n"),
        ("report a.jsonl", "README.md", "# Mine\n\n## Benchmark report\n"),
        ("report a.jsonl", "index.html", "<!doctype html>\n<div class=\"chart\" role=\"img\"></div>\n"),
    ] {
        let path = folder.text(name, text);
        let (status, _, errors) = folder.run(&format!("{command} --out {name}"));
        assert!(status == 2 && errors.contains("is left as it is"), "{name}: {errors}");
        assert_eq!(fs::read_to_string(path).unwrap(), text);
    }
    let wide: Vec<_> = format!("\u{FEFF}{FOREIGN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let path = folder.text("wide.jsonl", &wide);
    assert_has(&folder.run(&format!("{bench} --out wide.jsonl")).2, &["save it as UTF-8"]);
    assert_eq!(fs::read(path).unwrap(), wide);
    for ending in ["md", "html", "svg", "md", "html", "svg"] {
        assert_eq!(folder.run(&format!("report a.jsonl --out again.{ending}")).0, 0);
    }
}

#[test]
fn records_of_format_1_are_read_whole_and_appended_to() {
    let (folder, stored) = (Folder::new(), include_str!("data/format-1.jsonl"));
    let file = folder.text("old.jsonl", stored);
    let words = ["2 of 4 results failed", "| 19.09 µs |", "| 1541.5 µs |", "32896 of 32896 wrong", "ZeroDivisionError"];
    assert_has(&folder.report(&file, "md"), &words);
    assert_eq!(folder.run("bench basics --filter vector_add --device cpu --rounds 1 --out old.jsonl").0, 0);
    assert!(fs::read_to_string(&file).unwrap().starts_with(stored));
    assert_eq!(summarize(&[file], None).unwrap().latencies.len(), 5);
}

fn any_value() -> impl Strategy<Value = Value> {
    let numbers = [0.0, -1.0, 5e-324, 1e-9, 1e10, 1e29, 1e300, -1e300, 1.0 + f64::EPSILON].map(Value::from);
    let others = [json!(null), json!(true), json!(u64::MAX), json!(""), json!([]), json!([1, 1]), json!({})];
    prop_oneof![
        prop::sample::select([&numbers[..], &others].concat()),
        any::<f64>().prop_map(Value::from),
        ".{0,6}".prop_map(Value::from)
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(0), failure_persistence: None, ..ProptestConfig::with_cases(400) })]

    #[test]
    fn any_damage_gives_a_report_or_names_its_line(
        values in prop::collection::vec((0..24usize, prop::sample::select(&[
            "ts", "impl", "ok", "absmax", "share_of_peak", "host_ms", "peak_bytes", "err", "warnings", "corr.failures", "env.gpu",
            "wl.name", "wl.rows", "wl.columns", "wl.columns", "wl.flops", "wl.dtype", "lat_ms.p50", "lat_ms.raw_times", "lat_ms.waited",
        ]), any_value()), 0..4),
        bytes in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..2),
    ) {
        let (folder, mut records) = (Folder::new(), sweep(6));
        folder.file("clean.jsonl", &records);
        for (at, key, value) in values {
            records[at] = with(records[at].take(), key, value);
        }
        let mut text = fs::read(folder.file("fuzz.jsonl", &records)).unwrap();
        bytes.into_iter().for_each(|(at, byte)| *at.get_mut(&mut text) = byte);
        let (file, out) = (folder.text("fuzz.jsonl", text), folder.0.path().join("fuzz.html"));
        match report(std::slice::from_ref(&file), &out, &Style::default()) {
            Err(error) => prop_assert!(error.to_string().contains("fuzz.jsonl, line "), "{error}"),
            Ok(_) => {
                let page = fs::read_to_string(out).unwrap();
                let mut paths = page.split(" d=\"").skip(1).map(|rest| rest.split('"').next().unwrap());
                prop_assert!(!paths.any(|path| path.contains("NaN") || path.contains("inf")));
                prop_assert!(folder.run("compare clean.jsonl fuzz.jsonl").0 < 2);
            }
        }
    }
}
