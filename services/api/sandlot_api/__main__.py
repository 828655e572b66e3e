from sandlot_shared.runtime.startup import start

start("sandlot_api")
