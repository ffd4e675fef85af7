//! Accepts connections, and winds them down when the service stops.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use embercell_vmm_manager::task::{Parting, Service};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;

const MAX_CONNECTIONS: u32 = 4096;
const HEADER_DEADLINE: Duration = Duration::from_secs(30);
const LAST_RESPONSES: Duration = Duration::from_secs(3);
/// Closing on a caller who is still sending a body resets the connection, and loses the refusal that
/// it was sent. So the rest is read and thrown away, for this long at most.
const LINGER: Duration = Duration::from_secs(30);
/// Nothing signals that a descriptor has come free.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Serves until `stop` resolves. Then it stops the service, and lets those who wait hear the outcome.
pub async fn serve(
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    service: Arc<Service>,
    stop: impl Future<Output = Parting>,
) {
    let (routes, closing) = (super::router(Arc::clone(&service)), CancellationToken::new());
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS as usize));
    let accept = async {
        while let Ok(place) = Arc::clone(&room).acquire_owned().await {
            match listener.accept().await {
                Ok((stream, _)) => {
                    let conversation = converse(stream, tls.clone(), routes.clone(), closing.clone());
                    tokio::spawn(async move { drop((conversation.await, place)) });
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(ACCEPT_RETRY).await;
                }
            }
        }
    };
    let parting = tokio::select! {
        () = accept => Parting::Leave,
        parting = stop => parting,
    };
    drop(listener);
    service.stop(parting).await;
    closing.cancel();
    let _ = timeout(LAST_RESPONSES, room.acquire_many(MAX_CONNECTIONS)).await;
    service.close().await;
}

/// A connection's failure is its caller's business, so there is no error to report.
async fn converse(
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    routes: Router,
    closing: CancellationToken,
) -> Option<()> {
    stream.set_nodelay(true).ok()?;
    let stream = match tls {
        None => Either::Left(stream),
        Some(tls) => Either::Right(timeout(HEADER_DEADLINE, tls.accept(stream)).await.ok()?.ok()?),
    };
    let mut protocol = http1::Builder::new();
    protocol.timer(TokioTimer::new()).header_read_timeout(HEADER_DEADLINE);
    let mut connection = protocol.serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes));
    let Some(outcome) = closing.run_until_cancelled(&mut connection).await else {
        Pin::new(&mut connection).graceful_shutdown();
        return connection.await.ok();
    };
    outcome.ok()?;
    let (mut stream, mut nowhere) = (connection.into_parts().io.into_inner(), tokio::io::sink());
    closing.run_until_cancelled(timeout(LINGER, tokio::io::copy(&mut stream, &mut nowhere))).await.map(drop)
}
