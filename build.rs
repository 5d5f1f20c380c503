//! Generates the bindings from a configured nginx tree.
//!
//! `NGINX_SOURCE_DIR` and `NGINX_BUILD_DIR` name the tree, as they do for nginx-sys. With
//! neither, the default source is configured under `OUT_DIR`.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const HEADERS: &str = "
#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_event.h>
";

fn main() -> ExitCode {
    match build() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("ngx-evcore: {error}");
            ExitCode::FAILURE
        }
    }
}

fn build() -> Result<()> {
    if env::var("CARGO_CFG_TARGET_OS")? != "linux"
        || env::var("CARGO_CFG_TARGET_POINTER_WIDTH")? != "64"
    {
        return Err("64-bit Linux is the only supported system".into());
    }
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let (source, objs) = match (path_var("NGINX_SOURCE_DIR")?, path_var("NGINX_BUILD_DIR")?) {
        (Some(source), Some(objs)) => (source, objs),
        (Some(source), None) => (source.clone(), source.join("objs")),
        (None, Some(objs)) => (objs.join(".."), objs),
        (None, None) => configure_default(&out)?,
    };
    let flags = preprocessor_flags(&source, &objs)?;

    let bindings = bindgen::builder()
        .header_contents("nginx_headers.h", HEADERS)
        .clang_args(&flags)
        .allowlist_type("ngx_(event|connection|cycle|listening|pool|rbtree|msec)_t")
        .allowlist_var("NGX_(OK|ERROR|AGAIN|DEBUG|THREADS|LOG_.*|MAX_ERROR_STR)")
        .allowlist_var("NGX_(UPDATE_TIME|POST_EVENTS|USE_EPOLL_EVENT|TIMER_LAZY_DELAY)")
        .generate_comments(false)
        .derive_debug(false)
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new().rerun_on_header_files(false)))
        .generate()?
        .to_string();
    fs::write(out.join("bindings.rs"), &bindings)?;

    for option in ["NGX_DEBUG", "NGX_THREADS"] {
        let cfg = option.to_lowercase();
        println!("cargo::rustc-check-cfg=cfg({cfg})");
        if bindings.contains(&format!("const {option}: u32 = 1;")) {
            println!("cargo::rustc-cfg={cfg}");
        }
    }
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libngx_evcore.so.0");
    // The test host compiles nginx's own C with these.
    println!("cargo::metadata=cflags={}", shlex::try_join(flags.iter().map(String::as_str))?);
    Ok(())
}

fn path_var(name: &str) -> Result<Option<PathBuf>> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var_os(name)
        .filter(|value| !value.is_empty())
        .map(|value| fs::canonicalize(&value).map_err(|e| format!("{name}={value:?}: {e}").into()))
        .transpose()
}

/// Configures a copy of the default source. The modules left out change no layout that the
/// library reads, and would need PCRE's and zlib's headers.
fn configure_default(out: &Path) -> Result<(PathBuf, PathBuf)> {
    let source = run(Command::new("sh").args(["scripts/nginx-source", "1.28.3"]).arg(out))?;
    let source = PathBuf::from(source.trim_end());
    if !source.join("objs/Makefile").exists() {
        run(Command::new("sh").current_dir(&source).args([
            "auto/configure",
            "--with-compat",
            "--with-threads",
            "--without-http_rewrite_module",
            "--without-http_gzip_module",
        ]))?;
    }
    let objs = source.join("objs");
    Ok((source, objs))
}

fn run(command: &mut Command) -> Result<String> {
    let output = command.output().map_err(|e| format!("{command:?}: {e}"))?;
    let stdout = String::from_utf8_lossy(&output.stdout);
    if !output.status.success() {
        let stderr = String::from_utf8_lossy(&output.stderr);
        return Err(format!("{command:?} failed:\n{stdout}{stderr}").into());
    }
    Ok(stdout.into_owned())
}

/// The include paths and macros with which nginx's makefile compiles the core.
fn preprocessor_flags(source: &Path, objs: &Path) -> Result<Vec<String>> {
    let path = objs.join("Makefile");
    let makefile = fs::read_to_string(&path)
        .map_err(|e| format!("{}: {e}; run nginx's configure first", path.display()))?
        .replace("\\\n", " ");
    println!("cargo::rerun-if-changed={}", path.display());

    let mut words = makefile
        .lines()
        .filter_map(|line| line.strip_prefix("CFLAGS =").or(line.strip_prefix("CORE_INCS =")))
        .flat_map(shlex::Shlex::new);
    let mut flags = Vec::new();
    while let Some(word) = words.next() {
        let Some(flag) = ["-I", "-isystem", "-D", "-U"].into_iter().find(|f| word.starts_with(f))
        else {
            continue;
        };
        let value = match &word[flag.len()..] {
            "" => words.next().unwrap_or_default(),
            joined => joined.to_owned(),
        };
        flags.push(match flag {
            "-D" | "-U" => format!("{flag}{value}"),
            _ => format!("{flag}{}", source.join(value).display()),
        });
    }
    Ok(flags)
}
