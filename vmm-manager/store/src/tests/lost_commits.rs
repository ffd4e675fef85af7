//! Commits on PostgreSQL whose replies never arrive.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use tokio::io::{AsyncReadExt, AsyncWriteExt, copy};
use tokio::net::{TcpListener, TcpStream, UnixStream};

use super::*;

/// What the proxy loses of the next commit. It then closes that connection.
#[derive(Clone, Copy, Debug)]
enum Loss {
    Request,
    Reply,
}

type NextLoss = Arc<Mutex<Option<Loss>>>;

async fn relay(mut client: TcpStream, socket: PathBuf, next_loss: NextLoss) -> std::io::Result<()> {
    client.set_nodelay(true)?;
    let (mut from_client, mut to_client) = client.split();
    let (mut from_server, mut to_server) = UnixStream::connect(socket).await?.into_split();
    let mut buffer = vec![0; 64 << 10];
    let until_loss = async {
        while let length @ 1.. = from_client.read(&mut buffer).await? {
            let is_commit = buffer[..length].ends_with(b"COMMIT\0");
            if let Some(loss) = next_loss.lock().unwrap().take_if(|_| is_commit) {
                return Ok(Some((loss, length)));
            }
            to_server.write_all(&buffer[..length]).await?;
        }
        std::io::Result::Ok(None)
    };
    let lost = tokio::select! {
        lost = until_loss => lost?,
        _ = copy(&mut from_server, &mut to_client) => None,
    };
    if let Some((Loss::Reply, length)) = lost {
        to_server.write_all(&buffer[..length]).await?;
        from_server.read_u8().await?;
    }
    Ok(())
}

async fn node_behind_proxy(postgres: &mut Postgres) -> (Store, NextLoss) {
    add_tenant(&postgres.store("direct").await.unwrap(), "acme").await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("postgres://embercell@{}/postgres?sslmode=disable", listener.local_addr().unwrap());
    let socket = postgres.folder.path().join(".s.PGSQL.5432");
    let next_loss = NextLoss::default();
    let shared = Arc::clone(&next_loss);
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(relay(client, socket.clone(), Arc::clone(&shared)));
        }
    });
    let store = Store::named_by(&postgres.config("a", &url)).await.unwrap();
    store.leases().join(&peer("a"), "boot", LONG).await.unwrap();
    (store, next_loss)
}

#[tokio::test]
async fn a_commit_counts_once_whether_its_request_or_its_reply_is_lost() {
    let mut postgres = Postgres::start();
    let (store, next_loss) = node_behind_proxy(&mut postgres).await;
    let lose = |loss| assert!(next_loss.lock().unwrap().replace(loss).is_none());
    for loss in [Loss::Request, Loss::Reply] {
        lose(loss);
        let task = add_task(&store, "acme", json!({})).await;
        assert_eq!(store.placements().usage_of(None).await.unwrap()[..2], [0, 1], "{loss:?}");
        lose(Loss::Reply);
        assert!(finish(&store, &task).await);
    }
    assert_eq!(store.usage().total("acme", None, None).await.unwrap().tasks, 2);
    assert_eq!(store.placements().usage_of(None).await.unwrap()[..2], [0, 0]);

    lose(Loss::Request);
    let error = store.tenants().insert("lost", &TenantSettings::default(), now(), event()).await.unwrap_err();
    assert!(error.is_transient(), "{error}");
    assert!(store.tenants().get("lost").await.unwrap().is_none());
    let entries = store.audit().entries(&Default::default(), None, 9).await.unwrap();
    assert_eq!(entries.len(), 3, "one for the tenant, and one for each task");
}
