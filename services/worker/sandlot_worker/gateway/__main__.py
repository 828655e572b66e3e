from sandlot_worker.gateway.main import main

main()
