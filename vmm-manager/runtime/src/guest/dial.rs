//! Gets a connection to the agent that is known to work.

use std::io;
use std::pin::pin;
use std::time::Duration;

use embercell_protocol::frame::{self, Frame};
use embercell_protocol::{Error, greeting};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;

const FIRST_HEAD_START: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Connection {
    pub stream: UnixStream,
    /// The protocol version that the agent speaks.
    pub version: u16,
}

/// Makes a guest's first connection. If `reset` resolves first, it dials again at once and also returns true.
pub async fn first<F>(dial: impl Fn() -> F, reset: impl Future) -> io::Result<(Connection, bool)>
where
    F: Future<Output = io::Result<UnixStream>>,
{
    tokio::select! {
        biased;
        _ = reset => Ok((race(&dial).await?, true)),
        connection = race(&dial) => Ok((connection?, false)),
    }
}

/// Dials until a connection is greeted. While all stay silent, it adds new ones at growing intervals. The caller sets
/// the deadline.
pub async fn race<F>(dial: impl Fn() -> F) -> io::Result<Connection>
where
    F: Future<Output = io::Result<UnixStream>>,
{
    let mut attempts = FuturesUnordered::new();
    let mut head_start = FIRST_HEAD_START;
    loop {
        attempts.push(greet(dial()));
        let mut next_attempt = pin!(tokio::time::sleep(head_start));
        head_start *= 2;
        loop {
            tokio::select! {
                () = &mut next_attempt => break,
                Some(attempt) = attempts.next() => match attempt {
                    Ok(mut connection) => return attach(&mut connection.stream).await.map(|()| connection),
                    Err(error) if error.is_transient() => {}
                    Err(error) => return Err(io::Error::other(error)),
                },
            }
        }
    }
}

async fn greet(dialing: impl Future<Output = io::Result<UnixStream>>) -> Result<Connection, Error> {
    let mut connection = dialing.await?;
    match greeting::exchange(&mut connection).await? {
        version @ greeting::OLDEST_VERSION..=greeting::VERSION => {
            Ok(Connection { stream: connection, version })
        }
        unknown => Err(Error::Version(unknown)),
    }
}

async fn attach(connection: &mut UnixStream) -> io::Result<()> {
    let mut bytes = Vec::new();
    frame::encode(&Frame::<()>::Attach, &mut bytes).map_err(io::Error::other)?;
    connection.write_all(&bytes).await
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    /// Each connection gets the next greeting. The far ends stay open.
    async fn race_against(greetings: &[&[u8]]) -> (io::Result<Connection>, usize) {
        let far_ends = Mutex::new(Vec::new());
        let dial = || async {
            let (near, mut far) = UnixStream::pair()?;
            let greeting = greetings[far_ends.lock().unwrap().len().min(greetings.len() - 1)];
            far.write_all(greeting).await?;
            far_ends.lock().unwrap().push(far);
            Ok(near)
        };
        let outcome = tokio::time::timeout(Duration::from_secs(30), race(dial)).await.expect("it hung");
        (outcome, far_ends.lock().unwrap().len())
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_connection_loses_to_a_later_one() {
        let (outcome, attempts) = race_against(&[b"", b"", b"EMBERC\x02\x00"]).await;
        assert!(outcome.is_ok() && attempts >= 3);
    }

    #[tokio::test]
    async fn an_unknown_version_is_refused() {
        let (outcome, _) = race_against(&[b"EMBERC\x63\x00"]).await;
        assert!(outcome.unwrap_err().to_string().contains("version 99"));
    }
}
