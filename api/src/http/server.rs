//! Accepts connections, and winds them down when the service stops.

use std::sync::Arc;
use std::time::Duration;

use embercell_vmm_manager::task::Service;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;

const MAX_CONNECTIONS: usize = 4096;
const HEADER_DEADLINE: Duration = Duration::from_secs(30);
const LAST_RESPONSES: Duration = Duration::from_secs(3);
/// Nothing signals that a descriptor has come free.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Serves until `stop` resolves. Then it stops the service, and lets those who wait hear the outcome.
pub async fn serve(
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    service: Arc<Service>,
    stop: impl Future,
) {
    let routes = TowerToHyperService::new(super::router(Arc::clone(&service)));
    let (connections, room) = (GracefulShutdown::new(), Arc::new(Semaphore::new(MAX_CONNECTIONS)));
    let mut protocol = http1::Builder::new();
    protocol.timer(TokioTimer::new()).header_read_timeout(HEADER_DEADLINE);
    let accept = async {
        while let Ok(place) = Arc::clone(&room).acquire_owned().await {
            match listener.accept().await {
                Ok((stream, _)) => {
                    let _ = stream.set_nodelay(true);
                    let (tls, protocol, routes, watcher) =
                        (tls.clone(), protocol.clone(), routes.clone(), connections.watcher());
                    tokio::spawn(async move {
                        let stream = match tls {
                            None => Either::Left(stream),
                            Some(tls) => {
                                match tokio::time::timeout(HEADER_DEADLINE, tls.accept(stream)).await {
                                    Ok(Ok(stream)) => Either::Right(stream),
                                    _ => return,
                                }
                            }
                        };
                        drop((
                            watcher.watch(protocol.serve_connection(TokioIo::new(stream), routes)).await,
                            place,
                        ));
                    });
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(ACCEPT_RETRY).await;
                }
            }
        }
    };
    tokio::select! {
        () = accept => {}
        _ = stop => {}
    }
    drop(listener);
    service.stop().await;
    let _ = tokio::time::timeout(LAST_RESPONSES, connections.shutdown()).await;
    service.close().await;
}
