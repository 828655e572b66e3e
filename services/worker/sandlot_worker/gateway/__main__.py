from sandlot_shared.startup import start

start("sandlot_worker.gateway")
