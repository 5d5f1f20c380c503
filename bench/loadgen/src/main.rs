//! The benchmarks' clients and backend. `bench/load.py` starts them, and talks to them in lines of
//! JSON. Every address is on loopback, and each process ends when its standard input does.
//!
//! `loadgen clients SPEC` opens the connections of a [`session::Spec`], and prints a line. Then it
//! runs each [`window::Plan`] that it reads, and prints a report. An empty line ends a plan early.
//!
//! `loadgen backend HTTP_PORT ECHO_PORT` prints a line when it listens, and answers each line that
//! it reads with the number of HTTP connections that it has accepted.

mod backend;
mod http1;
mod session;
mod window;

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Result, bail};
use tokio::io::{AsyncBufReadExt, BufReader, Lines, Stdin};

type Commands = Lines<BufReader<Stdin>>;

fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

async fn run() -> Result<()> {
    let commands = BufReader::new(tokio::io::stdin()).lines();
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["clients", spec] => window::serve(serde_json::from_str(spec)?, commands).await,
        ["backend", http, echo] => backend::serve(http.parse()?, echo.parse()?, commands).await,
        _ => bail!("usage: loadgen clients SPEC | loadgen backend HTTP_PORT ECHO_PORT"),
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    tokio::task::LocalSet::new().run_until(run()).await
}
