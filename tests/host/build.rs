//! Compiles the oracle from the nginx tree that the library was built for.

use std::path::{Path, PathBuf};
use std::{env, fs};

fn main() {
    let flags = shlex::split(&env::var("DEP_NGX_EVCORE_CFLAGS").unwrap()).unwrap();
    let out = PathBuf::from(env::var("OUT_DIR").unwrap());
    let event = flags.iter().find(|flag| flag.ends_with("src/event")).unwrap();
    let event = Path::new(&event["-I".len()..]);

    // These two share their files with much that the simulation has no use for.
    for (file, name) in [
        ("ngx_event.c", "ngx_process_events_and_timers"),
        ("modules/ngx_epoll_module.c", "ngx_epoll_process_events"),
    ] {
        let source = fs::read_to_string(event.join(file)).unwrap();
        let body = &source[source.find(&format!("\n{name}(")).unwrap()..];
        fs::write(out.join(format!("{name}.inc")), &body[..body.find("\n}\n").unwrap() + 3])
            .unwrap();
    }

    println!("cargo::rerun-if-changed=c");
    println!("cargo::rerun-if-changed=../../include");
    cc::Build::new()
        .files(["c/oracle.c", "c/prebuilt.c", "c/host.c"])
        .include("../../include")
        .include(&out)
        .flags(&flags)
        .define("NGX_EVCORE", "0")
        .extra_warnings(false)
        .warnings_into_errors(true)
        .compile("testhost");
}
