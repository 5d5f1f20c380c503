//! The committed header is what cbindgen makes of today's source.

use std::path::Path;
use std::{env, fs};

const SOURCES: [&str; 9] = [
    "src/exports/modules.rs",
    "src/exports/replaced.rs",
    "src/exports/status.rs",
    "src/exports/stalls.rs",
    "src/exports/hosting.rs",
    "src/nginx/client.rs",
    "src/nginx/host.rs",
    "src/nginx/loop_host.rs",
    "src/nginx/layout.rs",
];

#[test]
fn the_header_is_current() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config);
    let builder =
        SOURCES.iter().fold(builder, |builder, source| builder.with_src(root.join(source)));
    let mut generated = Vec::new();
    builder.generate().unwrap().write(&mut generated);
    let generated =
        String::from_utf8(generated).unwrap().replace("@VERSION@", env!("CARGO_PKG_VERSION"));

    let path = root.join("include/ngx_evcore.h");
    if env::var_os("UPDATE_HEADER").is_some() {
        fs::write(&path, &generated).unwrap();
    }
    assert!(
        fs::read_to_string(&path).unwrap() == generated,
        "the header is stale: run `make header`"
    );
}
