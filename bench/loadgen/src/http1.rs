//! Reads HTTP/1.1 messages, and throws their bodies away.

use anyhow::{Context, Result, anyhow, ensure};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};

/// Enough for any message of the benchmarks.
pub const MAX_HEADERS: usize = 16;

/// Reads up to and including the empty line.
pub async fn read_head(from: &mut (impl AsyncBufRead + Unpin)) -> Result<Vec<u8>> {
    let mut head = Vec::with_capacity(256);
    while !head.ends_with(b"\r\n\r\n") {
        ensure!(from.read_until(b'\n', &mut head).await? > 0, "closed without a message");
    }
    Ok(head)
}

pub async fn skip(from: &mut (impl AsyncBufRead + Unpin), length: u64) -> Result<()> {
    let skipped = tokio::io::copy_buf(&mut from.take(length), &mut tokio::io::sink()).await?;
    ensure!(skipped == length, "the body was cut short");
    Ok(())
}

pub fn header<'a>(headers: &[httparse::Header<'a>], name: &str) -> Option<&'a str> {
    let found = headers.iter().find(|header| header.name.eq_ignore_ascii_case(name))?;
    std::str::from_utf8(found.value).ok()
}

pub async fn skip_body(
    from: &mut (impl AsyncBufRead + Unpin),
    headers: &[httparse::Header<'_>],
) -> Result<()> {
    if header(headers, "transfer-encoding").is_none() {
        return skip(from, header(headers, "content-length").map_or(Ok(0), str::parse)?).await;
    }
    loop {
        let mut line = Vec::new();
        from.read_until(b'\n', &mut line).await?;
        let parsed = httparse::parse_chunk_size(&line).map_err(|error| anyhow!("{error}"))?;
        ensure!(parsed.is_complete(), "the body was cut short");
        let (_, size) = parsed.unwrap();
        skip(from, size + "\r\n".len() as u64).await?;
        if size == 0 {
            return Ok(());
        }
    }
}

/// Reads a whole response, and returns its status.
pub async fn read_response(from: &mut (impl AsyncBufRead + Unpin)) -> Result<u16> {
    let head = read_head(from).await?;
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut response = httparse::Response::new(&mut headers);
    response.parse(&head)?;
    skip_body(from, response.headers).await?;
    response.code.context("no status")
}
