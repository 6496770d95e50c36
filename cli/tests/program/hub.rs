//! Downloads of models.

use std::path::PathBuf;
use std::time::Duration;

use crate::mock_hub::{COMMIT, Hub, Reply, Request, WEIGHTS, bare};
use crate::support::{Place, assert_has};

const USE: &str = "generate own/tiny --prompt a --max-tokens 1";

fn cached(place: &Place, kind: &str, file: &str) -> PathBuf {
    place.path(&format!("home/.cache/huggingface/hub/models--own--tiny/{kind}/{COMMIT}/{file}"))
}

#[test]
fn a_model_is_fetched_once_into_files_that_others_can_read() {
    let hub = Hub::honest();
    let place = hub.place();
    assert_eq!(place.run(USE), place.run(&USE.replace("own/tiny", "model")));
    let permissions = |path: PathBuf| path.metadata().unwrap().permissions();
    assert_eq!(
        permissions(cached(&place, "snapshots", WEIGHTS)),
        permissions(place.path("model/config.json"))
    );
    assert!(cached(&place, ".no_exist", "tokenizer.model").exists() && !hub.requests().is_empty());
    place.run(USE);
    assert!(hub.requests().is_empty());
}

#[test]
fn a_bad_answer_is_never_cached() {
    type Fault = fn(&mut Reply);
    let faults: [(Fault, &str); 6] = [
        (|reply| reply.body.clear(), "cut short"),
        (|reply| (reply.body, reply.length) = (Vec::new(), 0), "cut short"),
        (|reply| *reply = bare(204, ""), "HTTP 204"),
        (|reply| *reply = bare(302, ""), "to nowhere"),
        (|reply| reply.headers += "content-type: text/html\r\n", "a web page"),
        (|reply| reply.body[200] ^= 1, "its hash is"),
    ];
    for (fault, cause) in faults {
        for file in [WEIGHTS, "config.json"] {
            let broken = Hub::start(move |request, reply| {
                if request.fetches(file) {
                    fault(reply);
                }
            });
            let mut place = broken.place();
            place.refuses(USE, cause);
            assert!(!cached(&place, "snapshots", file).exists());
            Hub::honest().serve(&mut place);
            place.run(USE);
        }
    }
}

#[test]
fn a_mirror_without_hashes_works_but_its_pages_are_not_taken_for_files() {
    let mirror = |is_broken: bool| {
        Hub::start(move |request, reply| {
            reply.headers = format!("x-repo-commit: {COMMIT}\r\netag: W/\"abc\"\r\n");
            if is_broken && request.fetches("tokenizer.json") {
                reply.body.fill(b'<');
            }
        })
    };
    mirror(false).place().run(USE);
    mirror(true).place().refuses(USE, "it is not JSON");
}

#[test]
fn a_bare_404_is_not_recorded() {
    let hub = Hub::start(|request, reply| {
        if request.path.ends_with("tokenizer_config.json") {
            *reply = bare(404, "");
        }
    });
    let mut place = hub.place();
    place.run(USE);
    assert!(!cached(&place, ".no_exist", "tokenizer_config.json").exists());
    Hub::honest().serve(&mut place);
    place.run(USE);
    assert!(cached(&place, "snapshots", "tokenizer_config.json").exists());
}

#[test]
fn a_busy_server_is_asked_again_and_a_cut_download_goes_on() {
    let mut count = 0;
    let hub = Hub::start(move |request, reply| {
        count += 1;
        match count % 3 {
            1 => *reply = bare(429, "retry-after: 0\r\n"),
            2 => *reply = bare(503, "retry-after: 0\r\n"),
            _ if request.fetches(WEIGHTS) => reply.body.truncate(8000),
            _ => {}
        }
    });
    let place = hub.place();
    place.run(USE);
    let mut starts: Vec<_> =
        hub.requests().iter().filter(|own| own.fetches(WEIGHTS)).map(|own| own.start).collect();
    starts.dedup();
    assert_eq!(starts, [0, 8000, 16000]);
    assert!(
        std::fs::read(cached(&place, "snapshots", WEIGHTS)).unwrap()
            == place.bytes("model/model.safetensors")
    );
}

#[test]
fn the_token_goes_to_the_hub_alone() {
    let store = Hub::honest();
    let url = store.url.clone();
    let hub = Hub::start(move |request, reply| {
        if request.path.ends_with(WEIGHTS) {
            let linked = reply.headers.replace("etag", "x-linked-etag");
            *reply = bare(
                302,
                &format!(
                    "{linked}x-linked-size: {}\r\nlocation: {url}/{WEIGHTS}\r\n",
                    reply.length
                ),
            );
        }
    });
    let mut place = hub.place();
    place.write("secret", "hf_test\n");
    place.variables.push(("HF_TOKEN_PATH", place.path("secret").display().to_string()));
    place.run(USE);
    assert!(hub.requests().iter().all(|own| own.token.as_deref() == Some("hf_test")));
    assert!(matches!(store.requests()[..], [Request { token: None, is_get: true, .. }]));
}

#[test]
fn a_revision_the_cache_folder_and_offline_mode_are_honoured() {
    let hub = Hub::honest();
    let mut place = hub.place();
    place.variables.push(("XDG_CACHE_HOME", place.path("caches").display().to_string()));
    place.run(
        "finetune --model own/tiny --revision refs/pr/1 --steps 1 --save-every 1 --output out",
    );
    assert_eq!(hub.requests()[0].path, "/own/tiny/resolve/refs%2Fpr%2F1/config.json");
    let reference = "caches/huggingface/hub/models--own--tiny/refs/refs/pr/1";
    assert_eq!(place.text(reference), COMMIT);

    // The run keeps its commit when the branch moves.
    place.write(reference, "f".repeat(40));
    place.variables.push(("HF_HUB_OFFLINE", "1".into()));
    assert_has(&place.run("finetune --resume --output out --steps 2"), "resuming after step 1");
    place.refuses(USE, "HF_HUB_OFFLINE is set");
    place.refuses(&format!("{USE} --revision ../x"), "is not a branch");
    place.refuses("generate model --revision main", "is a folder");
    assert!(hub.requests().is_empty());
}

#[test]
fn a_cached_model_does_not_need_the_hubs_consent() {
    for status in [401, 503] {
        let mut place = Hub::honest().place();
        let expected = place.run(USE);
        // Another client fetches only what it reads, and may note nothing of the rest.
        std::fs::remove_dir_all(cached(&place, ".no_exist", "")).unwrap();
        Hub::start(move |_, reply| *reply = bare(status, "")).serve(&mut place);
        let printed = place.run(USE);
        assert_has(&printed, &format!("HTTP {status}"));
        assert_eq!(printed.lines().next(), expected.lines().next());
        Hub::start(|_, reply| *reply = bare(401, "")).place().refuses(USE, "HTTP 401");
    }
}

#[test]
fn a_rate_limit_is_waited_out_and_so_is_an_absence() {
    let (mut is_limited, mut is_cut) = (true, true);
    let hub = Hub::start(move |request, reply| {
        if std::mem::take(&mut is_limited) {
            *reply = bare(
                429,
                "RateLimit: \"resolvers\";r=0;t=2\r\nRateLimit-Policy: \"fixed window\";q=3;w=300\r\n",
            );
        } else if request.fetches(WEIGHTS) && std::mem::take(&mut is_cut) {
            reply.body.truncate(8000);
            reply.absence = Duration::from_millis(1500);
        }
    });
    assert_has(&hub.place().run(USE), "asks for a wait of 2 s");
    assert!(hub.requests().iter().any(|request| request.fetches(WEIGHTS) && request.start == 8000));
}

#[test]
fn the_proxy_is_that_of_the_scheme_unless_the_host_is_exempt() {
    let (hub, proxy) = (Hub::honest(), Hub::honest());
    let address = hub.url.trim_start_matches("http://");
    for (exempt, is_direct) in [
        ("", false),
        ("example.org, 127.0.0.1", true),
        (address, true),
        ("*", true),
        ("27.0.0.1", false),
    ] {
        let mut place = hub.place();
        let socks = proxy.url.replace("http", "socks5");
        place.variables.extend([
            ("HTTP_PROXY", proxy.url.clone()),
            ("ALL_PROXY", socks),
            ("NO_PROXY", exempt.into()),
        ]);
        place.run(USE);
        assert_eq!(
            [proxy.requests().is_empty(), !hub.requests().is_empty()],
            [is_direct; 2],
            "{exempt}"
        );
    }
}

#[test]
fn another_commit_shares_the_weights_and_a_tilde_is_the_home_folder() {
    let hub = Hub::honest();
    let mut place = hub.place();
    place.variables.push(("HF_HOME", "~/hf".into()));
    place.run(USE);
    assert!(hub.requests().iter().any(|request| request.fetches(WEIGHTS)));
    place.run(&format!("{USE} --revision {}", "f".repeat(40)));
    let requests = hub.requests();
    assert!(!requests.is_empty() && requests.iter().all(|request| !request.is_get));
    assert!(
        place.path("home/hf/hub/models--own--tiny/blobs").is_dir() && !place.path("~").exists()
    );
}

#[test]
fn the_cache_is_never_the_output() {
    let place = Hub::honest().place();
    place.run(USE);
    let (snapshot, before) =
        (cached(&place, "snapshots", ""), place.bytes("model/model.safetensors"));
    for command in ["export own/tiny --format bf16", "finetune --model own/tiny --steps 1"] {
        place.refuses(
            &format!("{command} --overwrite --output {}", snapshot.display()),
            "is an input",
        );
    }
    assert!(std::fs::read(snapshot.join(WEIGHTS)).unwrap() == before);
}
