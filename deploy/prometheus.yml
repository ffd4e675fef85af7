# Scrapes one Embercell. Make the key with:
#   embercell keys create --tenant monitoring --role monitor >embercell.key
rule_files: [alerts.yml]

scrape_configs:
  - job_name: embercell
    scrape_interval: 15s
    authorization:
      credentials_file: embercell.key
    static_configs:
      - targets: ["127.0.0.1:7070"]
