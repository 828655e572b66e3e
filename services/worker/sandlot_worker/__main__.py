from sandlot_worker.main import main

main()
